//! Connections that are held open while their certificates cease to count.

use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use lab::{Ca, Lab};
use prost::Message;
use tokio::time::{sleep, timeout};

use super::{VERSION, call, connect, connect_as, failure, with_idle_agent};
use crate::rpc::{
    Channel,
    proto::machine::{ApplyConfigurationRequest, ApplyMode},
};

const EVENTS: &str = "/machine.MachineService/Events";
const APPLY: &str = "/machine.MachineService/ApplyConfiguration";

/// Returns once the connection and a stream on it have both ended.
async fn assert_ends(channel: &Channel, stream: impl StreamExt) {
    let ended = async {
        stream.count().await;
        while channel.is_open() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(Duration::from_secs(60), ended)
        .await
        .expect("the connection stays open");
}

/// Gives the agent a config that also accepts these CAs.
async fn accept(lab: &Lab, through: &Channel, cas: &[&Ca]) {
    let cas = Vec::from_iter(cas.iter().map(|ca| ca.as_yaml())).join(", ");
    let text = lab.config_text("advertisedSubnets: [192.0.2.0/24]", "");
    let request = ApplyConfigurationRequest {
        data: text
            .replace("machine:\n", &format!("machine:\n  acceptedCAs: [{cas}]\n"))
            .into(),
        mode: ApplyMode::Auto.into(),
        ..Default::default()
    };
    assert_eq!(failure(through, APPLY, request.encode_to_vec()).await, None);
}

#[test]
fn a_dropped_ca_loses_its_connections_at_once_and_no_other_does() {
    lab::test("", |lab| {
        with_idle_agent(lab, async {
            let admin = connect_as(lab, "os:admin").await;
            let old = Ca::new("old", &rcgen::PKCS_ED25519);
            accept(lab, &admin, &[&old]).await;
            let identity = old.issue_for_role("os:admin");
            let held = loop {
                if let Some(channel) = connect(lab, Some(&identity)).await {
                    break channel;
                }
            };
            let events = call(&held, EVENTS, Vec::new(), &[]).await.unwrap();

            // The call that drops its own CA still gets its answer.
            accept(lab, &held, &[]).await;
            assert!(failure(&held, VERSION, Vec::new()).await.is_some());
            assert_ends(&held, events).await;
            assert_eq!(failure(&admin, VERSION, Vec::new()).await, None);
        });
    });
}

#[test]
fn a_certificate_that_expires_loses_its_connections_and_not_sooner() {
    lab::test("", |lab| {
        with_idle_agent(lab, async {
            connect_as(lab, "os:admin").await;
            let end = SystemTime::now() + Duration::from_secs(5);
            let identity = lab.machine_ca.issue(&[], |params| {
                params
                    .distinguished_name
                    .push(rcgen::DnType::OrganizationName, "os:admin");
                params.not_after = end.into();
            });
            let held = connect(lab, Some(&identity)).await.unwrap();
            let events = call(&held, EVENTS, Vec::new(), &[]).await.unwrap();
            assert_ends(&held, events).await;
            assert!(SystemTime::now() >= end);
        });
    });
}
