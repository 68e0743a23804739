# Each key that the table calls honoured, with a value that makes a difference. It is split into
# configs at the lines of dots, since some keys rule out their counterparts in the other form. The
# last two have Kubernetes on.
machine:
  type: controlplane
  ca: {crt: MACHINE_CA_CERTIFICATE, key: MACHINE_CA_KEY}
  acceptedCAs: [{crt: ETCD_CA_CERTIFICATE}]
  certSANs: [api.example.org]
  env: {https_proxy: proxy.example.org}
  time: {servers: [ntp.example.org], disabled: true}
  install: {disk: /dev/sda, wipe: true}
  systemDiskEncryption: {state: {keys: [{nodeID: {}}]}}
  network:
    hostname: cp1
    nameservers: [10.0.0.2]
    searchDomains: [example.org]
    extraHostEntries: [{ip: 10.0.1.12, aliases: [cp2]}]
    interfaces:
      - deviceSelector: &nic {hardwareAddr: "02:*", permanentAddr: "04:*", busPath: "00:*", pciID: "8086:*", driver: igc, physical: true}
        ignore: true
      - interface: bond0
        <<: &link
          addresses: [10.0.1.11/24]
          cidr: 10.0.2.11/24
          mtu: 1400
          routes: [{network: 10.9.0.0/16, gateway: 10.0.1.1, source: 10.0.1.11, metric: 5, mtu: 1300, table: 7}]
          dhcp: true
          dhcpOptions: {routeMetric: 9, ipv4: false, ipv6: true, duidv6: "00030001020000000001"}
          vip: {ip: 10.0.1.9}
        vlans: [{vlanId: 7, <<: *link}]
        bond:
          interfaces: [eth1]
          deviceSelectors: [*nic]
          mode: 802.3ad
          resendIgmp: 2
          peerNotifyDelay: 200
          <<: BOND_OPTIONS
      - interface: bond1
        bond: {mode: active-backup, arpIPTarget: [10.0.1.1], <<: ARP_OPTIONS}
cluster:
  clusterName: prod
  controlPlane: {endpoint: "https://api.example.org:6443"}
  ca: {crt: ETCD_CA_CERTIFICATE, key: ETCD_CA_KEY}
  network: {podSubnets: [10.244.0.0/16], serviceSubnets: [10.96.0.0/12]}
  etcd:
    ca: {crt: ETCD_CA_CERTIFICATE, key: ETCD_CA_KEY}
    advertisedSubnets: [10.0.1.0/24]
    listenSubnets: [10.0.0.0/16]
    extraArgs: {snapshot-count: 7}
---
kind: QuorumConfig
discovery: {static: [cp1]}
# . . .
machine: {type: controlplane, ca: {crt: MACHINE_CA_CERTIFICATE, key: MACHINE_CA_KEY}}
cluster: {etcd: {ca: {crt: ETCD_CA_CERTIFICATE, key: ETCD_CA_KEY}, subnet: 10.0.1.0/24}}
---
kind: LinkConfig
name: eth0
<<: LINK
---
kind: VLANConfig
name: storage
parent: bond0
vlanID: 7
vlanMode: 802.1ad
<<: LINK
---
kind: BondConfig
name: bond0
links: [eth1]
hardwareAddr: "02:00:00:00:00:01"
bondMode: 802.3ad
resendIGMP: 2
peerNotifDelay: 200
<<: [LINK, BOND_OPTIONS]
---
{kind: BondConfig, name: bond1, bondMode: active-backup, arpIpTargets: [10.0.1.1], missedMax: 3, <<: ARP_OPTIONS}
---
{kind: DHCPv4Config, name: eth0, routeMetric: 9, ignoreRoutes: true, clientIdentifier: duid, duidRaw: "00:04:01"}
---
{kind: DHCPv6Config, name: eth0, routeMetric: 9, clientIdentifier: duid, duidRaw: "00:04:01"}
---
{kind: LinkAliasConfig, name: net0, selector: {match: "true"}}
---
{kind: HostnameConfig, hostname: cp1, auto: "off"}
---
{kind: ResolverConfig, nameservers: [{address: 10.0.0.2}], searchDomains: {domains: [example.org]}}
---
{kind: StaticHostConfig, name: 10.0.1.12, hostnames: [cp2]}
---
{kind: TimeSyncConfig, enabled: false, ntp: {servers: [ntp.example.org]}}
---
{kind: Layer2VIPConfig, name: 10.0.1.9}
---
{kind: HCloudVIPConfig, name: 10.0.1.8}
---
{kind: ExtensionServiceConfig, name: quorumd, configFiles: [{content: "discovery: {static: [cp1]}"}]}
---
{kind: EnvironmentConfig, variables: {HTTP_PROXY: proxy.example.org}}
---
{kind: TrustedRootsConfig, certificates: ETCD_CA_CERTIFICATE}
---
{kind: UnattendedInstallConfig, provisioning: {diskSelector: {match: 'disk.dev_path == "/dev/sda"'}, wipe: true}}
---
{kind: KubeClusterConfig, clusterName: prod, endpoint: "https://api.example.org:6443"}
---
{kind: KubeAPIServerCAConfig, issuingCA: {cert: ETCD_CA_CERTIFICATE, key: ETCD_CA_KEY}}
---
{kind: KubeNetworkConfig, podSubnets: [10.244.0.0/16], serviceSubnets: [10.96.0.0/12]}
---
{kind: VolumeConfig, name: IMAGECACHE}
---
{kind: VolumeConfig, name: STATE, encryption: {keys: [{tpm: {}}]}}
---
{kind: NetworkDefaultActionConfig, ingress: block}
---
{kind: NetworkRuleConfig, name: api, portSelector: {ports: [50000], protocol: tcp}, ingress: [{subnet: 10.0.0.0/8, except: 10.9.0.0/16}]}
# . . .
machine:
  type: controlplane
  ca: {crt: MACHINE_CA_CERTIFICATE, key: MACHINE_CA_KEY}
  controlPlane: {controllerManager: {disabled: false}, scheduler: {disabled: false}}
cluster:
  etcd: {ca: &ca {crt: ETCD_CA_CERTIFICATE, key: ETCD_CA_KEY}}
  controlPlane: {endpoint: "https://api.example.org:6443", localAPIServerPort: 7443}
  network: {dnsDomain: example.local}
  ca: *ca
  acceptedCAs: [{crt: MACHINE_CA_CERTIFICATE}]
  aggregatorCA: *ca
  serviceAccount: {key: ETCD_CA_KEY}
  adminKubeconfig: {certLifetime: 1h0m0s}
  secretboxEncryptionSecret: AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=
  aescbcEncryptionSecret: AAAAAAAAAAAAAAAAAAAAAA==
  token: abcdef.0123456789abcdef
  inlineManifests: [{contents: "{apiVersion: v1, kind: Namespace, metadata: {name: a}}"}]
  externalCloudProvider: {enabled: true}
  apiServer:
    <<: &program {image: "program:v1.34.3", extraArgs: {v: 2}, env: {GOGC: 50}}
    certSANs: [api.example.com]
    admissionControl: [{name: PodSecurity, configuration: {kind: PodSecurityConfiguration}}]
    auditPolicy: {rules: [{level: None}]}
    authorizationConfig: [{name: ours, type: Webhook, webhook: {timeout: 3s}}]
  controllerManager: *program
  scheduler: {<<: *program, config: {parallelism: 4}}
---
{kind: QuorumConfig, discovery: {static: [cp1]}, kubernetes: {enabled: true}}
# . . .
machine: {type: controlplane, ca: {crt: MACHINE_CA_CERTIFICATE, key: MACHINE_CA_KEY}}
cluster: {etcd: {ca: {crt: ETCD_CA_CERTIFICATE, key: ETCD_CA_KEY}}}
---
{kind: QuorumConfig, discovery: {static: [cp1]}, kubernetes: {enabled: true}}
---
{kind: KubeClusterConfig, endpoint: "https://api.example.org:6443"}
---
{kind: KubeAPIServerConfig, apiPort: 7443, certExtraSANs: [api.example.com], <<: PROGRAM}
---
{kind: KubeControllerManagerConfig, enabled: true, <<: PROGRAM}
---
{kind: KubeSchedulerConfig, enabled: true, config: {parallelism: 4}, <<: PROGRAM}
---
{kind: KubeNetworkConfig, dnsDomain: example.local, nodeCIDRMaskSizeIPv4: 26, nodeCIDRMaskSizeIPv6: 80}
---
kind: KubeAPIServerCAConfig
issuingCA: {cert: ETCD_CA_CERTIFICATE, key: ETCD_CA_KEY}
acceptedCAs: [MACHINE_CA_CERTIFICATE]
rootCABundle: MACHINE_CA_CERTIFICATE
---
{kind: KubeAggregatorCAConfig, issuingCA: {cert: ETCD_CA_CERTIFICATE, key: ETCD_CA_KEY}, acceptedCAs: [MACHINE_CA_CERTIFICATE]}
---
kind: KubeServiceAccountConfig
issuer: {privateKey: ETCD_CA_KEY, issuerURL: "https://issuer.example.org"}
accepted: {publicKeys: [MACHINE_CA_CERTIFICATE], issuers: ["https://old.example.org"], audiences: [ours]}
---
{kind: KubeAdmissionControlConfig, name: PodSecurity, configuration: {kind: PodSecurityConfiguration}}
---
{kind: KubeAuditPolicyConfig, configuration: {rules: [{level: None}]}}
---
{kind: KubeAuthorizerConfig, name: ours, type: Webhook, webhook: {timeout: 3s}}
---
{kind: KubeAuthorizerConfig, name: rbac, type: RBAC}
---
{kind: KubeAuthenticationConfig, configuration: {anonymous: {enabled: true}}}
---
{kind: KubeAuthenticationWebhookConfig, kubeconfig: "kind: Config", version: v1, cacheTTL: 5m0s}
---
{kind: KubeEtcdEncryptionConfig, config: {resources: [{resources: [secrets], providers: [{identity: {}}]}]}}
---
{kind: KubeInlineManifestConfig, manifest: "{apiVersion: v1, kind: Namespace, metadata: {name: a}}"}
