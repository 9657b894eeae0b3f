site_name: qwen3-jax
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2

nav:
  - Home: index.md
  - Guides:
      - text.md
      - chat.md
      - many-requests.md
      - batch.md
      - structured-output.md
      - speculation.md
      - evaluation.md
      - server.md
      - server-api.md
      - command-line.md
      - architectures.md
      - checkpoints.md
      - quantization.md
      - long-contexts.md
      - tokens.md
      - insides.md
      - fine-tuning.md
      - sharding.md
      - cpu.md
  - Reference:
      - reference/text.md
      - reference/options.md
      - reference/tokens.md
      - reference/weights.md
      - reference/kernels.md
      - reference/commands.md
      - checkpoint-format.md
      - performance.md
      - verification.md
      - CHANGELOG.md
  - Internals:
      - development.md
      - engine.md
      - kernels.md
      - megakernel.md
      - adding-an-architecture.md

exclude_docs: |
  hooks.py
  __pycache__/
hooks:
  - docs/hooks.py
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            show_if_no_docstring: true
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            filters: ["!^_", "^__call__$"]
            line_length: 100
            docstring_section_style: list
