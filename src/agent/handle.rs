//! What the loop shares with the API and the probers. Each side only publishes; none waits for another.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    time::Instant,
};

use super::clock::wall_millis;
use crate::{
    model::{Ask, Report},
    net::Host,
    pki::Credentials,
    plan::Answer,
    rpc::proto::quorumd::{DescribeRequest, Description},
    status::Status,
};

pub const REPORT_FORMAT: u32 = 1;
const MAX_CALLERS: usize = 64;
/// How long an agent that has called stays a hint.
const CALLER_MEMORY: Duration = Duration::from_secs(60);

pub struct Order {
    pub ask: Ask,
    pub reply: oneshot::Sender<Answer>,
}

pub struct Handle {
    pub status: watch::Sender<Arc<Status>>,
    pub credentials: watch::Sender<Option<Arc<Credentials>>>,
    pub(super) report: watch::Sender<Option<Report>>,
    /// Tells the loop to look again.
    pub(super) wake: Arc<Notify>,
    callers: watch::Sender<BTreeMap<IpAddr, Caller>>,
    orders: mpsc::Sender<Order>,
}

struct Caller {
    last_call: Instant,
    has_news: bool,
}

impl Handle {
    pub fn new(status: Status) -> (Arc<Handle>, mpsc::Receiver<Order>) {
        let (orders, inbox) = mpsc::channel(1);
        let handle = Handle {
            status: watch::Sender::new(Arc::new(status)),
            credentials: watch::Sender::default(),
            report: watch::Sender::default(),
            wake: Arc::default(),
            callers: watch::Sender::default(),
            orders,
        };
        (Arc::new(handle), inbox)
    }

    /// Orders are carried out one at a time. `None` if the agent stops first.
    pub async fn order(&self, ask: Ask) -> Option<Answer> {
        let (reply, answer) = oneshot::channel();
        self.orders.send(Order { ask, reply }).await.ok()?;
        answer.await.ok()
    }

    /// Answers another agent, and notes where it can be asked in return.
    pub fn describe(&self, request: &DescribeRequest) -> Option<Description> {
        if let Some(Host::Address(address)) = Host::parse_node(&request.address) {
            self.callers.send_modify(|callers| {
                let known = callers.get(&address);
                let has_news = request.has_news || known.is_none_or(|caller| caller.has_news);
                if known.is_some() || callers.len() < MAX_CALLERS {
                    callers.insert(address, Caller { last_call: Instant::now(), has_news });
                }
                if has_news {
                    self.wake.notify_one();
                }
            });
        }
        let report = serde_json::to_vec(self.report.borrow().as_ref()?).ok()?;
        Some(Description { format: REPORT_FORMAT, report, clock: wall_millis() })
    }

    /// The agents that have called lately, and whether each has had news since this was last asked.
    pub(super) fn take_callers(&self) -> Vec<(IpAddr, bool)> {
        let mut taken = Vec::new();
        self.callers.send_modify(|callers| {
            callers.retain(|_, caller| caller.last_call.elapsed() < CALLER_MEMORY);
            taken.extend(callers.iter_mut().map(|(address, caller)| (*address, std::mem::take(&mut caller.has_news))));
        });
        taken
    }
}
