//! Talos's settings, as the real programs take them, and the objects that the agent keeps.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use lab::{ControlPlane, SUBNET, ensure, eventually, https};
use serde_json::json;

use crate::{API_SERVER, alone, apply, in_lab, serving};

const MANIFEST: &str = "
apiVersion: example.org/v1
kind: Lamp
metadata: {name: desk, namespace: home}
spec: {watts: WATTS, lit: yes}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: lamps.example.org}
spec:
  group: example.org
  scope: Namespaced
  names: {kind: Lamp, plural: lamps}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: home}}
";

#[test]
fn the_token_and_the_manifests_follow_the_config_and_yield_to_other_owners() {
    in_lab(|lab| {
        let kube = ControlPlane::new(lab);
        let with = |watts: &str, token: &str| {
            let manifests =
                json!([{"name": "lamps", "contents": MANIFEST.replace("WATTS", watts)}]);
            let text = kube.config_text(&format!("inlineManifests: {manifests}"), &alone());
            text.replace(ControlPlane::TOKEN, token)
        };
        let node = serving(lab, &kube, &with("40", ControlPlane::TOKEN));
        let first = node.pid_of(API_SERVER);
        let shows = |words: &str, expected: &str| {
            eventually(words, || {
                let shown = kube.kubectl(node.address(), words)?;
                ensure(shown.trim() == expected, shown)
            });
        };
        let lamp = "get lamp desk -n home -o jsonpath={.spec}";
        shows(lamp, r#"{"lit":true,"watts":40}"#);

        let tokens = "get secrets -n kube-system -o name";
        shows(tokens, "secret/bootstrap-token-abcdef");
        kube.until(
            &node,
            "delete clusterrolebinding system-bootstrap-node-bootstrapper",
        );
        shows(
            "auth can-i create csr -A --as=worker --as-group=system:bootstrappers:nodes",
            "yes",
        );

        let next_token = "uvwxyz.0123456789abcdef";
        node.cli(&apply(lab, &with("60", next_token))).succeeds();
        shows(lamp, r#"{"lit":true,"watts":60}"#);
        shows(tokens, "secret/bootstrap-token-uvwxyz");

        kube.until(
            &node,
            r#"patch lamp desk -n home --type=merge -p {"spec":{"watts":75}}"#,
        );
        node.cli(&apply(lab, &with("100", next_token))).succeeds();
        node.warns("the Lamp desk is not applied");
        shows(lamp, r#"{"lit":true,"watts":75}"#);
        assert_eq!(node.pid_of(API_SERVER), first);
    });
}

#[test]
fn secrets_open_under_talos_names_and_a_new_key_goes_in_by_steps() {
    in_lab(|lab| {
        let kube = ControlPlane::new(lab);
        let [old, new] = [[7; 32], [8; 32]].map(|key| BASE64_STANDARD.encode(key));
        let aescbc = kube
            .config_text("", &alone())
            .replace("secretboxEncryptionSecret", "aescbcEncryptionSecret");
        let node = serving(lab, &kube, &aescbc);
        let stored_with = |name: &str, prefix: &str| {
            kube.until(
                &node,
                &format!("create secret generic {name} --from-literal=word=in-the-clear"),
            );
            let raw = node
                .etcdctl(&format!("get /registry/secrets/default/{name}"))
                .succeeds();
            assert!(
                raw.contains(prefix) && !raw.contains("in-the-clear"),
                "{raw}"
            );
        };
        stored_with("early", "k8s:enc:aescbc:v1:key1:");

        let both = aescbc.replace(
            "  aescbc",
            &format!("  secretboxEncryptionSecret: {new}\n  aescbc"),
        );
        node.cli(&apply(lab, &both))
            .fails_with("could not read each other's data");
        let providers = json!([
            {"aescbc": {"keys": [{"name": "key1", "secret": old}]}},
            {"secretbox": {"keys": [{"name": "key2", "secret": new}]}},
        ]);
        let config = json!({"resources": [{"resources": ["secrets"], "providers": providers}]});
        let document = json!({"kind": "KubeEtcdEncryptionConfig", "config": config});
        node.cli(&apply(lab, &format!("{aescbc}---\n{document}")))
            .succeeds();
        node.cli(&apply(lab, &both)).succeeds();

        stored_with("late", "k8s:enc:secretbox:v1:key2:");
        let early = kube.until(&node, "get secret early -o jsonpath={.data.word}");
        assert_eq!(early, BASE64_STANDARD.encode("in-the-clear"));
    });
}

#[test]
fn the_documents_of_newer_talos_releases_take_effect() {
    in_lab(|lab| {
        let mut kube = ControlPlane::new(lab);
        kube.port = 7443;
        let issuing = |ca: &lab::Ca| json!({"cert": ca.0.crt, "key": ca.0.key});
        let pod_security = json!({
            "apiVersion": "pod-security.admission.config.k8s.io/v1",
            "kind": "PodSecurityConfiguration",
            "defaults": {"enforce": "baseline"},
        });
        let audited = json!({"level": "Metadata", "resources": [{"resources": ["configmaps"]}]});
        let anonymous = json!({"enabled": true, "conditions": [{"path": "/readyz"}]});
        let issuer =
            json!({"privateKey": kube.accounts_key, "issuerURL": "https://issuer.example.org"});
        let manifest = "{apiVersion: v1, kind: ConfigMap, metadata: {name: inline}}";
        let documents = [
            json!({"kind": "KubeClusterConfig", "endpoint": "https://10.77.0.1:7443"}),
            json!({"kind": "KubeAPIServerCAConfig", "issuingCA": issuing(&kube.ca)}),
            json!({"kind": "KubeAggregatorCAConfig", "issuingCA": issuing(&kube.aggregator_ca)}),
            json!({"kind": "KubeServiceAccountConfig", "issuer": issuer}),
            json!({"kind": "KubeAPIServerConfig", "apiPort": 7443, "image": "kube-apiserver:v1.99.0"}),
            json!({"kind": "KubeSchedulerConfig", "config": {"profiles": [{"schedulerName": "ours"}]}}),
            json!({"kind": "KubeNetworkConfig", "serviceSubnets": ["10.111.0.0/24"],
                   "podSubnets": ["10.222.0.0/16"], "nodeCIDRMaskSizeIPv4": 26, "nodeCIDRMaskSizeIPv6": 64}),
            json!({"kind": "KubeAdmissionControlConfig", "name": "PodSecurity", "configuration": pod_security}),
            json!({"kind": "KubeAuditPolicyConfig", "configuration": {"rules": [audited]}}),
            json!({"kind": "KubeAuthenticationConfig", "configuration": {"anonymous": anonymous}}),
            json!({"kind": "KubeAuthorizerConfig", "name": "rbac", "type": "RBAC"}),
            json!({"kind": "KubeInlineManifestConfig", "name": "one", "manifest": manifest}),
        ];
        let mut text = lab.config_text(&format!("advertisedSubnets: [{SUBNET}]"), &alone());
        let off = text.clone();
        text += "kubernetes: {enabled: true}\n";
        text.extend(documents.map(|document| format!("---\n{document}\n")));

        // Here it is turned on, and off again, in a cluster that runs already.
        let [mut node] = lab.nodes([1]);
        kube.start(&mut node, &lab.file("config.yaml", &off));
        node.cli("status --wait 120s --cluster").succeeds();
        node.cli("kubeconfig -").fails_with("kubernetes.enabled");
        node.cli(&apply(lab, &text)).succeeds();
        kube.kubectl(node.address(), "get namespaces").unwrap();

        node.warns("and not v1.99.0");
        kube.until(&node, "get configmap inline");
        assert_eq!(
            kube.until(
                &node,
                "get service kubernetes -o jsonpath={.spec.clusterIP}"
            ),
            "10.111.0.1"
        );
        let discovery = kube.until(&node, "get --raw /.well-known/openid-configuration");
        assert!(
            discovery.contains("https://issuer.example.org"),
            "{discovery}"
        );
        let anonymously = |path: &str| {
            https(
                "10.77.0.1:7443",
                kube.ca.client(None),
                &format!("GET {path}"),
                "",
            )
            .unwrap()
            .0
        };
        assert_eq!(
            [anonymously("/readyz"), anonymously("/version")],
            [200, 401]
        );

        kube.until(
            &node,
            r#"run plain --image=none --overrides={"spec":{"schedulerName":"ours"}}"#,
        );
        let refusal = kube.kubectl(node.address(), "run bold --image=none --privileged");
        assert!(refusal.unwrap_err().contains("violates PodSecurity"));
        let worker = lab.file(
            "node.json",
            json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "w"}}).to_string(),
        );
        kube.until(&node, &format!("create -f {}", worker.display()));
        kube.until(
            &node,
            "wait node/w --for=jsonpath={.spec.podCIDR}=10.222.0.0/26",
        );
        kube.until(
            &node,
            "wait pod/plain --for=jsonpath={.status.conditions[0].reason}=Unschedulable",
        );

        let audit =
            fs::read_to_string(node.root.join("var/log/quorumd-audit/kube-apiserver.log")).unwrap();
        assert!(audit.contains("configmaps/inline") && !audit.contains("/nodes/w"));

        node.cli(&apply(lab, &off)).succeeds();
        node.until("runs no Kubernetes", |status| {
            status["kubernetes"].is_null()
        });
        assert_eq!(node.pid_of(API_SERVER), None);
        assert!(
            !node
                .root
                .join("run/quorumd/kubernetes/kube-apiserver")
                .exists()
        );
    });
}
