# promtool test rules alerts-test.yaml
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'quorumd_blocker{instance="spare", code="cluster-full"}', values: 1x30}
      - {series: 'quorumd_blocker{instance="cp1", code="no-quorum"}', values: 1x30}
      - {series: 'quorumd_blocker{instance="cp2", code="starting"}', values: 1x9 stale}
      - {series: 'quorumd_blocker{instance="cp2", code="etcd-failed"}', values: _x10 1x20}
      - {series: 'quorumd_cluster_blocker{instance="cp2", code="on-trial"}', values: 1x30}
      - {series: 'quorumd_cluster_blocker{instance="cp3", code="trial-failed"}', values: 1x30}
      - {series: 'quorumd_snapshot_age_seconds{instance="cp1", store="local"}', values: 3000+60x30}
      - {series: 'quorumd_snapshot_age_seconds{instance="cp1", store="s3"}', values: Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf}
      - {series: 'quorumd_snapshot_interval_seconds{instance="cp1", store="local"}', values: 3600x30}
      - {series: 'quorumd_snapshot_interval_seconds{instance="cp1", store="s3"}', values: 3600x30}
      - {series: 'quorumd_membership_actions_total{job="q", instance="a", action="replace", result="ok"}', values: _x5 1x20}
      - {series: 'quorumd_membership_actions_total{job="q", instance="b", action="replace", result="ok"}', values: _x9 2x20}
      - {series: 'quorumd_kubernetes_ready{instance="cp1", program="kube-apiserver"}', values: 1x30}
      - {series: 'quorumd_kubernetes_ready{instance="cp2", program="kube-scheduler"}', values: 0x30}
      - {series: 'quorumd_disk_size_bytes{instance="cp1"}', values: 1e10x30}
      - {series: 'quorumd_disk_free_bytes{instance="cp1"}', values: 1e9x30}
      - {series: 'quorumd_disk_size_bytes{instance="cp2"}', values: 1e12x30}
      - {series: 'quorumd_disk_free_bytes{instance="cp2"}', values: 5e10x30}
      - {series: 'quorumd_database_size_bytes{instance="cp1"}', values: 1e8x30}
      - {series: 'quorumd_database_quota_bytes{instance="cp1"}', values: 2e9x30}
      - {series: 'quorumd_database_size_bytes{instance="cp2"}', values: 17e8x30}
      - {series: 'quorumd_database_quota_bytes{instance="cp2"}', values: 2e9x30}
    alert_rule_test:
      - eval_time: 18m
        alertname: QuorumdDiskFilling
        exp_alerts:
          - exp_labels: {severity: warning, instance: cp1}
            exp_annotations: {summary: etcd's disk on cp1 is nearly full.}
      - eval_time: 18m
        alertname: QuorumdQuotaFilling
        exp_alerts:
          - exp_labels: {severity: warning, instance: cp2}
            exp_annotations: {summary: The database on cp2 has over 80% of its quota.}
      - eval_time: 18m
        alertname: QuorumdMembersFlapping
        exp_alerts:
          - exp_labels: {severity: warning, job: q}
            exp_annotations: {summary: Members were replaced more than twice in an hour.}
      - eval_time: 18m
        alertname: QuorumdNoQuorum
        exp_alerts:
          - exp_labels: {severity: critical, instance: cp1, code: no-quorum}
            exp_annotations: {summary: cp1 is outside any quorum.}
      - eval_time: 18m
        alertname: QuorumdBlocked
        exp_alerts:
          - exp_labels: {severity: warning, instance: cp2}
            exp_annotations: {summary: cp2 is not a healthy voter. `quorumd status` says why.}
      - eval_time: 18m
        alertname: QuorumdSnapshotStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: cp1, store: s3}
            exp_annotations: {summary: cp1 knows of no recent s3 snapshot.}
      - eval_time: 18m
        alertname: QuorumdChangeNotTaken
        exp_alerts:
          - exp_labels: {severity: warning, instance: cp3, code: trial-failed}
            exp_annotations: {summary: "cp3 sees a flag, a binary or a CA that failed its trial or is held back."}
      - eval_time: 18m
        alertname: QuorumdKubernetesDown
        exp_alerts:
          - exp_labels: {severity: warning, instance: cp2, program: kube-scheduler}
            exp_annotations: {summary: A program of Kubernetes's does not serve on cp2. `quorumd status` says why.}
