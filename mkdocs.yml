site_name: headrace

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Start: [index.md, tutorial.md, concepts.md, guarantees.md, migrating.md]
  - Guides: [publishing.md, middlewares.md, testing.md, outbox.md, applications.md, time.md, jobs.md, paid-work.md, wrappers.md, django.md, codecs.md]
  - Backends: [choosing.md, sql.md, redis.md, kafka.md, rabbitmq.md, nats.md, telegram.md, telegram-sending.md, aiogram.md]
  - Operating: [production.md, operating.md, cli.md, plugins.md, slow-service.md]
  - Internals: [extending.md, reference.md, formats.md, architecture.md, benchmarks.md, chaos.md]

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
