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
    alert_rule_test:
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
