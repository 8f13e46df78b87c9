"""Apache's own Kafka jars, fetched once through Maven."""

import tempfile
from pathlib import Path

from tests.support.programs import fetch, locked_cache, provide

VERSION = "4.4.0"

# Kafka brings no logging backend, and without one it says nothing, not even that it has started.
_POM = f"""
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>headrace</groupId><artifactId>broker</artifactId><version>0</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId>
      <version>{VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""
_COPY = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"


def java_with_kafka() -> list[str]:
    """The start of a command that runs a class of Kafka's."""
    java = provide("java", debian="default-jre-headless", conda="openjdk=17")
    return [java, "-cp", f"{_jars(java)}/*"]


def _jars(java: str) -> Path:
    with locked_cache() as cache:
        jars = cache / f"kafka-{VERSION}"
    if jars.exists():
        return jars
    maven = provide("mvn", debian="maven", conda="maven")
    # Filled aside and then renamed, so that an interrupted download never looks complete.
    with locked_cache() as cache, tempfile.TemporaryDirectory(dir=cache) as aside:
        if not jars.exists():
            pom = Path(aside, "pom.xml")
            pom.write_text(_POM)
            options = ["--batch-mode", "--quiet", "--file", pom, "-DincludeScope=runtime"]
            fetch(maven, *options, _COPY, JAVA_HOME=str(Path(java).resolve().parents[1]))
            Path(aside, "target", "dependency").rename(jars)
    return jars
