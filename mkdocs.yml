site_name: Surefoot
theme:
  name: readthedocs
  highlightjs: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
nav:
  - Guide:
      - index.md
      - wrappers.md
      - faults.md
      - training.md
      - envs.md
      - robots.md
      - gradients.md
      - pytorch.md
      - benchmarks.md
  - Reference:
      - reference/api.md
      - reference/config.md
      - reference/commands.md
      - reference/formats.md
      - reference/patches.md
  - Project:
      - architecture.md
      - changelog.md
