# Nodes that find each other through DNS, and wait for `quorumd bootstrap` on one of them.
#
# The four CA values are placeholders, as in automatic.yaml.
version: v1alpha1
machine:
  type: controlplane
  ca:
    crt: MACHINE_CA_CERTIFICATE
    key: MACHINE_CA_KEY
cluster:
  controlPlane:
    # A hint: its host may lead to the cluster, and its silence blocks nothing.
    endpoint: https://api.example.org:6443
  etcd:
    ca:
      crt: ETCD_CA_CERTIFICATE
      key: ETCD_CA_KEY
    # Applied in order. Each plain entry gives one address, and a ! entry takes its matches out again.
    advertisedSubnets:
      - 10.0.0.0/16
      - "!10.0.99.0/24"
      - fd00:10::/64
    extraArgs:
      quota-backend-bytes: 8589934592
---
# A floating address is never advertised. quorumd does not manage it.
apiVersion: v1alpha1
kind: Layer2VIPConfig
name: 10.0.1.10
link: eth1
---
# `talosctl validate` rejects the kind QuorumConfig, and accepts the same keys in this form.
apiVersion: v1alpha1
kind: ExtensionServiceConfig
name: quorumd
configFiles:
  - mountPath: /etc/quorumd.yaml
    content: |
      size: 5
      discovery:
        # Looks up _etcd-server-ssl, _etcd-server, _etcd-client-ssl and _etcd-client below _tcp.example.org.
        srv: {domain: example.org}
      certificates:
        lifetime: 168h
        extraSANs: [etcd.example.org]
