site_name: rank-coordinator
theme:
  name: material
  font: false  # Or every page would load fonts from another site.
  features: [content.code.copy, navigation.sections, search.highlight]
hooks: [docs/generate.py]
exclude_docs: |
  generate.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            filters: ["!^_"]
nav:
  - Overview: README.md
  - tutorial.md
  - Training jobs: [watch.md, torchrun.md, nodes.md, slurm.md, deploy.md]
  - Servers: [vllm.md, embedding.md, failover.md, service.md, ray.md]
  - Finding faults: [reports.md, inspect.md, testing.md]
  - Code on ranks: [all-reduce.md, messages.md, gpus.md]
  - Reference:
      - reference/commands.md
      - reference/python.md
      - glossary.md
      - what-we-change.md
      - operation-log.md
      - security.md
      - performance.md
      - CHANGELOG.md
  - Contributors: [CONTRIBUTING.md, architecture.md]
