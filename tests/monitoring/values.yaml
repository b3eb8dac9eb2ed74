# Turns on everything that the chart leaves off, for the lint and the cluster tests.
monitoring:
  podMonitor: {enabled: true, labels: {release: prometheus}}
  alerts: {enabled: true}
  dashboard: {enabled: true}
networkPolicy:
  enabled: true
  scrapers:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  modelNamespaces: [default]
