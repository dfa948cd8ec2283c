site_name: kelpiex
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: "*.py"
plugins:
  - search
nav:
  - index.md
  - getting-started.md
  - sensor.md
  - pair-source.md
  - timing.md
  - imaging.md
  - photon-statistics.md
  - scans.md
  - archive.md
  - glossary.md
  - api.md
  - opening-runs.md
  - quality.md
  - explore.md
  - report.md
  - campaigns.md
  - batch-systems.md
  - own-measurements.md
  - events.md
  - from-dapkel.md
  - changelog.md
  - windows.md
  - raw-format.md
  - results-format.md
  - archive-format.md
  - performance.md
  - limits.md
  - architecture.md
