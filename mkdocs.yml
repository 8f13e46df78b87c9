site_name: headrace

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - concepts.md
  - guarantees.md
  - publishing.md
  - outbox.md
  - Backends: [sqlite.md, postgres.md, sql.md, redis.md, kafka.md, telegram.md]
  - Building: [applications.md, time.md, middlewares.md, plugins.md, wrappers.md, jobs.md, testing.md, migrating.md]
  - Operating: [cli.md, slow-service.md]
  - Inside: [architecture.md, backends.md, benchmarks.md, chaos.md]
  - Reference: [reference.md, backend-api.md, lowlevel.md]

validation:
  anchors: warn
  omitted_files: warn

markdown_extensions:
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
