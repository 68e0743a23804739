# Three nodes that found a cluster by themselves. Give this same file to each.
#
# The four CA values are placeholders. `quorumd gen config` writes a file like this one with new CAs, and so does
# `talosctl gen config`. Each value is the base64 of a PEM file.
version: v1alpha1
machine:
  type: controlplane
  # Signs the certificates of port 50000: the agents' own, and operators'.
  ca:
    crt: MACHINE_CA_CERTIFICATE
    key: MACHINE_CA_KEY
cluster:
  etcd:
    # Signs etcd's server, peer and client certificates.
    ca:
      crt: ETCD_CA_CERTIFICATE
      key: ETCD_CA_KEY
    # etcd waits for an address in here, however late it comes, and uses no other.
    advertisedSubnets:
      - 10.0.1.0/24
---
apiVersion: v1alpha1
kind: QuorumConfig
# The number of voters. A node that finds the cluster full stands by as a spare.
size: 3
# Found once every listed node has said that it has never seen a cluster.
bootstrap: auto
# A voter that is dead for this long loses its place, if a node waits for it.
replaceAfter: 5m
discovery:
  static: [10.0.1.11, 10.0.1.12, 10.0.1.13]
