# A pod with `runtimeClassName: sinter` runs under Sinter, on a node that has the label below.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: sinter
handler: sinter
scheduling:
  nodeSelector:
    sinter: "true"
---
# With `sinter-fused`, its containers share one monitor too. That needs protection keys: see `sinter doctor`.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: sinter-fused
handler: sinter-fused
scheduling:
  nodeSelector:
    sinter-fused: "true"
