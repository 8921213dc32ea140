site_name: rankframe
strict: true
nav:
  - Start: index.md
  - Guides:
      - Species trends: monitoring.md
      - Imputing missing values: imputation.md
      - Multivariate regression: regression.md
      - Files: files.md
      - Scale: scale.md
      - Coming from R: from-r.md
  - Models:
      - LORIS: models.md
      - Regression: regression-models.md
  - Benchmarks:
      - LORIS and trends: benchmarks.md
      - Regression: regression-benchmarks.md
  - API: api.md
  - Architecture: architecture.md
  - Contributing: contributing.md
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
            inherited_members: [path]
            members_order: source
            filters: ["!^_"]
            docstring_options:
              returns_multiple_items: false
              warn_missing_types: false
