//! The name server that every host of the lab uses.

use std::{
    net::{IpAddr, UdpSocket},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{Name, RData, Record, rdata::SRV},
};

use crate::HUB;

#[derive(Default)]
struct Zone {
    records: Vec<Record>,
    failing: Option<Name>,
    delay: Duration,
}

pub struct Dns(Arc<Mutex<Zone>>);

impl Dns {
    pub fn start() -> Dns {
        let socket = UdpSocket::bind((HUB, 53)).unwrap();
        let zone = Arc::<Mutex<Zone>>::default();
        let dns = Dns(zone.clone());
        thread::spawn(move || {
            let mut packet = [0; 4096];
            while let Ok((length, asker)) = socket.recv_from(&mut packet) {
                let zone = zone.lock().unwrap();
                let reply = zone.answer(Message::from_vec(&packet[..length]).unwrap());
                let (socket, delay) = (socket.try_clone().unwrap(), zone.delay);
                thread::spawn(move || {
                    thread::sleep(delay);
                    socket.send_to(&reply.to_vec().unwrap(), asker).ok();
                });
            }
        });
        dns
    }

    pub fn host(&self, host: &str, address: IpAddr) {
        let record = Record::from_rdata(name(host), 0, address.into());
        self.0.lock().unwrap().records.push(record);
    }

    /// Every answer comes after this long.
    pub fn slow_down(&self, delay: Duration) {
        self.0.lock().unwrap().delay = delay;
    }

    pub fn service(&self, service: &str, host: &str, port: u16) {
        let data = RData::SRV(SRV::new(0, 0, port, name(host)));
        self.0
            .lock()
            .unwrap()
            .records
            .push(Record::from_rdata(name(service), 0, data));
    }

    /// Answers SERVFAIL for one name, or for none.
    pub fn fail(&self, failing: Option<&str>) {
        self.0.lock().unwrap().failing = failing.map(name);
    }
}

impl Zone {
    fn answer(&self, request: Message) -> Message {
        let query = request.queries[0].clone();
        let mut reply = request.into_response();
        let named: Vec<&Record> = self
            .records
            .iter()
            .filter(|record| record.name == *query.name())
            .collect();
        reply.metadata.recursion_available = true;
        reply.metadata.response_code = match () {
            () if self.failing.as_ref() == Some(query.name()) => ResponseCode::ServFail,
            () if named.is_empty() => ResponseCode::NXDomain,
            () => ResponseCode::NoError,
        };
        reply.add_answers(
            named
                .into_iter()
                .filter(|record| record.record_type() == query.query_type())
                .cloned(),
        );
        reply
    }
}

fn name(text: &str) -> Name {
    Name::from_ascii(format!("{text}.")).unwrap()
}
