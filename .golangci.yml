version: "2"

run:
  build-tags: [verbs]
  allow-serial-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - copyloopvar
    - durationcheck
    - misspell
    - nolintlint
  exclusions:
    presets: [std-error-handling] # unchecked Close, Flush and prints

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
