# `make docs` builds the site. tools/docs_site.py adds the README, the API reference and the
# source files that pages link to. Each page is named by its path in the repository.
site_name: fd-backends
use_directory_urls: false  # So that the pages also open straight from the disk.
hooks: [tools/docs_site.py]

theme:
  name: material
  font: false  # The theme would fetch its fonts from another host.
  features: [content.code.copy, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Read the source, and never import it.
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true

nav:
  - Overview: README.md
  - Changes: CHANGELOG.md
  - Using it:
      - docs/installing.md
      - docs/usage.md
      - docs/sampling.md
      - docs/models.md
      - docs/server.md
      - docs/rl.md
      - docs/devices.md
      - docs/performance.md
  - Writing a backend:
      - docs/vendor-guide.md
      - docs/contract.md
      - docs/conformance.md
  - Extending the core:
      - docs/adding-a-model.md
      - docs/architecture.md
      - docs/contributing.md
