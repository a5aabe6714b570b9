site_name: dmlframe
docs_dir: ../docs
site_dir: ../site
theme:
  name: material
  font: false
markdown_extensions: [tables, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../src]
          options: {show_root_heading: true, show_source: false, separate_signature: true, heading_level: 3}
nav:
  - Quick start: index.md
  - Method chains and groups: chains.md
  - Estimands: estimands.md
  - A/B tests: experiments.md
  - Quantile effects: quantiles.md
  - Dose response: dose_response.md
  - Log odds: log_odds.md
  - Missing outcomes: missing_outcomes.md
  - Difference in differences: did.md
  - Regression discontinuity: discontinuity.md
  - Methods: methods.md
  - Learners: learners.md
  - Inference: inference.md
  - Inputs and limits: inputs.md
  - Heterogeneity: heterogeneity.md
  - The causal forest: causal_forest.md
  - Saving and scoring: deployment.md
  - Uplift and policies: uplift.md
  - Checking a fit: diagnostics.md
  - Sensitivity: sensitivity.md
  - Scale: scale.md
  - Reporting: reporting.md
  - Coming from elsewhere: migrating.md
  - API reference: api.md
  - Accuracy: accuracy.md
  - Speed: benchmarks.md
  - Architecture: architecture.md
  - Changelog: changelog.md
