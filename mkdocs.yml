site_name: Surefoot
theme:
  name: mkdocs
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
            # The other methods are for the wrappers' use of each other.
            filters:
              - ^(begin_unroll|end_unroll|declare_info|names|steps)$
              - ^(reset|step|state|flush|close|render|episode_length_buf)$
              - ^(with_flag|sample|make_env)$
              - ^(readings|reward_terms)$
            docstring_section_style: table
            show_labels: false
            docstring_options:
              warn_missing_types: false
nav:
  - Guide:
      - index.md
      - tutorial.md
      - joystick.md
      - terrain.md
      - hardware.md
      - wrappers.md
      - faults.md
      - training.md
      - envs.md
      - robots.md
      - fastsac.md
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
