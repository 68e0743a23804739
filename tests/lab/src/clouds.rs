//! Stand-ins for the two clouds. Hetzner's API and both metadata services are written from their
//! documented shapes. EC2, Auto Scaling, IAM and S3 are moto, behind a mock that adds faults and
//! the one call that moto lacks.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    process::{Child, Command},
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use crate::{Lab, Mock, ensure, eventually, http_with, mock::Request};

/// The lab's address on the public bridge, which a host has from its first moment.
const PUBLIC: &str = "http://198.51.100.254";
const MOTO: &str = "127.0.0.1:5000";

fn text(status: u16, body: impl ToString) -> (u16, Vec<u8>) {
    (status, body.to_string().into())
}

pub struct Hetzner {
    pub metadata: Mock,
    pub api: Mock,
    pub user_data: Arc<Mutex<Option<Vec<u8>>>>,
    /// Each host that has the label, with its status and whether it is attached to the network.
    servers: Arc<Mutex<BTreeMap<u8, (&'static str, bool)>>>,
}

impl Hetzner {
    pub const TOKEN: &str = "hzT0k3nOfTheLab9fKq2Vx7LmW4pRs8Yd";

    pub fn start() -> Hetzner {
        let user_data = Arc::<Mutex<Option<Vec<u8>>>>::default();
        let servers = Arc::<Mutex<BTreeMap<_, _>>>::default();
        let given = user_data.clone();
        let listed = servers.clone();
        let metadata = Mock::start(8081, None, move |request| {
            match request.line.strip_prefix("GET /hetzner/v1/") {
                Some("userdata") => given
                    .lock()
                    .unwrap()
                    .clone()
                    .map_or(text(404, ""), |bytes| (200, bytes)),
                Some("metadata/hostname") => text(200, format!("server-{}", request.host())),
                Some("metadata/network-config") => text(200, network_config(request.host())),
                _ => text(404, ""),
            }
        });
        Hetzner {
            metadata,
            api: Mock::start(8082, None, move |request| {
                hetzner_api(request, &listed.lock().unwrap())
            }),
            user_data,
            servers,
        }
    }

    /// The URLs of the mocks, each with the name of the agent's flag that takes it.
    pub fn urls() -> [(&'static str, String); 2] {
        [
            ("metadata-url", format!("{PUBLIC}:8081")),
            ("api-url", format!("{PUBLIC}:8082/v1")),
        ]
    }

    pub fn discovery() -> String {
        format!(
            "discovery: {{hcloud: {{labelSelector: 'cluster in (lab,x)', token: {}, network: etcd}}}}\n",
            Hetzner::TOKEN
        )
    }

    pub fn set(&self, host: u8, status: &'static str, is_attached: bool) {
        self.servers
            .lock()
            .unwrap()
            .insert(host, (status, is_attached));
    }
}

fn network_config(host: u8) -> String {
    format!(
        "config:\n- mac_address: 02:00:00:00:01:{host:02x}\n  name: eth0\n  subnets:\n  - ipv4: true\n    type: dhcp\n  \
         - address: 2001:db8:{host}::1/64\n    gateway: fe80::1\n    ipv6: true\n    type: static\n  type: physical\nversion: 1\n"
    )
}

fn hetzner_api(request: &Request, servers: &BTreeMap<u8, (&str, bool)>) -> (u16, Vec<u8>) {
    if request.header("authorization") != Some(&format!("Bearer {}", Hetzner::TOKEN)) {
        return text(
            401,
            json!({"error": {"code": "unauthorized", "message": "unable to authenticate"}}),
        );
    }
    if request.line == "GET /v1/networks?name=etcd" {
        return text(
            200,
            json!({"networks": [{"id": 77, "name": "etcd", "ip_range": "10.77.0.0/16"}]}),
        );
    }
    let Some(query) = request
        .line
        .strip_prefix("GET /v1/servers?label_selector=cluster+in+%28lab%2Cx%29&")
    else {
        return text(400, json!({"error": {"code": "invalid_input"}}));
    };
    let page: usize = query
        .split('&')
        .find_map(|pair| pair.strip_prefix("page="))
        .map_or(1, |page| page.parse().unwrap());
    let describe = |(host, (status, is_attached)): (&u8, &(&str, bool))| {
        // Another network comes first, with an address in the same range.
        let mut networks =
            vec![json!({"network": 5, "ip": format!("10.77.0.{}", host + 100), "alias_ips": []})];
        networks.extend(is_attached.then(
            || json!({"network": 77, "ip": format!("10.77.0.{host}"), "alias_ips": ["10.77.0.99"]}),
        ));
        let public = json!({"ipv4": {"ip": format!("198.51.100.{host}")}, "ipv6": null});
        json!({"id": host, "name": format!("server-{host}"), "status": status, "private_net": networks, "public_net": public})
    };
    let listed: Vec<Value> = servers
        .iter()
        .skip(2 * (page - 1))
        .take(2)
        .map(describe)
        .collect();
    let pagination = json!({"page": page, "per_page": 2, "next_page": (servers.len() > 2 * page).then_some(page + 1), "total_entries": null});
    text(
        200,
        json!({"servers": listed, "meta": {"pagination": pagination}}),
    )
}

#[derive(Default)]
pub struct Account {
    pub user_data: Option<Vec<u8>>,
    /// Part of each session token, so raising it ends every metadata session.
    pub token_generation: u32,
    pub terminating: BTreeSet<u8>,
    /// The hosts whose termination hook has been completed.
    pub released: BTreeSet<u8>,
    instances: BTreeMap<u8, String>,
    credentials: Value,
    is_checking: bool,
}

pub struct Aws {
    pub metadata: Mock,
    pub api: Mock,
    pub account: Arc<Mutex<Account>>,
    subnet: String,
    moto: Child,
}

fn element(xml: &str, name: &str) -> String {
    xml.split_once(&format!("<{name}>"))
        .unwrap_or_else(|| panic!("no {name} in {xml}"))
        .1
        .split('<')
        .next()
        .unwrap()
        .to_owned()
}

/// Sends moto a request with a fake signature, which it accepts unless it is checking signatures.
fn ask_moto(service: &str, request: &str, body: &str) -> String {
    let scope = format!(
        "Credential=lab/20260101/eu-central-1/{service}/aws4_request, SignedHeaders=host, Signature=0"
    );
    let kind = if request == "POST /" {
        "application/x-www-form-urlencoded"
    } else {
        "text/plain"
    };
    let headers = format!(
        "Host: {MOTO}\r\nAuthorization: AWS4-HMAC-SHA256 {scope}\r\nContent-Type: {kind}\r\n"
    );
    let (status, reply) = eventually("moto answers", || http_with(MOTO, request, &headers, body));
    ensure(status == 200, (body, &reply))
        .map(|()| reply)
        .unwrap()
}

fn action(service: &str, form: &str) -> String {
    ask_moto(service, "POST /", &format!("Action={form}"))
}

/// Creates the private subnet and an empty Auto Scaling group in it. Returns the subnet's ID.
fn create_subnet_and_group() -> String {
    let vpc = element(&action("ec2", "CreateVpc&CidrBlock=10.77.0.0/16"), "vpcId");
    let subnet = element(
        &action(
            "ec2",
            &format!("CreateSubnet&VpcId={vpc}&CidrBlock=10.77.0.0/24"),
        ),
        "subnetId",
    );
    action(
        "autoscaling",
        "CreateLaunchConfiguration&LaunchConfigurationName=lab&ImageId=ami-1&InstanceType=t3.small",
    );
    let group = "AutoScalingGroupName=etcd&LaunchConfigurationName=lab&MinSize=0&MaxSize=20&DesiredCapacity=0";
    action(
        "autoscaling",
        &format!("CreateAutoScalingGroup&{group}&VPCZoneIdentifier={subnet}"),
    );
    subnet
}

/// Creates the nodes' IAM role. Returns its credentials, as the metadata service gives them.
fn create_node_role() -> Value {
    let policy = |statement: Value| json!({"Version": "2012-10-17", "Statement": [statement]});
    let trust = policy(
        json!({"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}),
    );
    let role = element(
        &action(
            "iam",
            &format!("CreateRole&RoleName=node&AssumeRolePolicyDocument={trust}"),
        ),
        "Arn",
    );
    let rights = policy(
        json!({"Effect": "Allow", "Action": ["ec2:DescribeInstances", "s3:GetObject"], "Resource": "*"}),
    );
    action(
        "iam",
        &format!("PutRolePolicy&RoleName=node&PolicyName=node&PolicyDocument={rights}"),
    );
    let issued = action(
        "sts",
        &format!("AssumeRole&RoleArn={role}&RoleSessionName=node"),
    );
    let [key_id, secret, token] =
        ["AccessKeyId", "SecretAccessKey", "SessionToken"].map(|name| element(&issued, name));
    json!({"Code": "Success", "AccessKeyId": key_id, "SecretAccessKey": secret, "Token": token})
}

impl Aws {
    pub const DISCOVERY: &str = "discovery: {aws: {tags: {cluster: lab one}}}\n";

    pub fn start(lab: &Lab) -> Aws {
        let log = File::create(lab.dir.join("moto.txt")).unwrap();
        let mut command = Command::new(lab.tool("moto/bin/python"));
        command
            .args(["-m", "moto.server", "-H", "127.0.0.1", "-p", "5000"])
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let moto = command
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
            .spawn()
            .unwrap();
        let subnet = create_subnet_and_group();
        let credentials = create_node_role();

        let (account, metadata) = Aws::metadata_only();
        account.lock().unwrap().credentials = credentials;
        let shared = account.clone();
        Aws {
            metadata,
            api: Mock::start(8084, None, move |request| aws_api(request, &shared)),
            account,
            subnet,
            moto,
        }
    }

    /// The URL of an endpoint that, like each of AWS's, serves one service and no other.
    pub fn endpoint(&self, service: &'static str, port: u16) -> String {
        let account = self.account.clone();
        Mock::start(port, None, move |request| {
            let signature = request.header("authorization").unwrap_or_default();
            if signature.contains(&format!("/{service}/aws4_request")) {
                aws_api(request, &account)
            } else {
                text(400, "<Error><Code>InvalidAction</Code></Error>")
            }
        });
        format!("{PUBLIC}:{port}")
    }

    pub fn metadata_only() -> (Arc<Mutex<Account>>, Mock) {
        let account = Arc::<Mutex<Account>>::default();
        (
            account.clone(),
            Mock::start(8083, None, move |request| {
                imds(request, &account.lock().unwrap())
            }),
        )
    }

    /// The URLs of the mocks, each with the name of the agent's flag that takes it.
    pub fn urls() -> [(&'static str, String); 3] {
        [
            ("metadata-url", format!("{PUBLIC}:8083")),
            ("api-url", format!("{PUBLIC}:8084")),
            ("s3-url", format!("{PUBLIC}:8084")),
        ]
    }

    /// Launches an instance into the Auto Scaling group. It has the cluster's tag unless it is a
    /// stranger.
    pub fn launch(&self, host: u8, is_stranger: bool) {
        let tag = format!(
            "TagSpecification.1.ResourceType=instance&TagSpecification.1.Tag.1.Key=cluster&TagSpecification.1.Tag.1.Value={}",
            if is_stranger { "other" } else { "lab+one" }
        );
        let form = format!(
            "RunInstances&ImageId=ami-1&MinCount=1&MaxCount=1&SubnetId={}&PrivateIpAddress=10.77.0.{host}&{tag}",
            self.subnet
        );
        let id = element(&action("ec2", &form), "instanceId");
        action(
            "autoscaling",
            &format!("AttachInstances&AutoScalingGroupName=etcd&InstanceIds.member.1={id}"),
        );
        self.account.lock().unwrap().instances.insert(host, id);
    }

    /// Ends an instance; `verb` is `Stop` or `Terminate`. The instance leaves its group first, or
    /// moto would launch another.
    pub fn end(&self, host: u8, verb: &str) {
        let id = self.account.lock().unwrap().instances[&host].clone();
        if action("autoscaling", "DescribeAutoScalingInstances").contains(&id) {
            action(
                "autoscaling",
                &format!(
                    "DetachInstances&AutoScalingGroupName=etcd&ShouldDecrementDesiredCapacity=true&InstanceIds.member.1={id}"
                ),
            );
        }
        action("ec2", &format!("{verb}Instances&InstanceId.1={id}"));
    }

    pub fn put_object(&self, bucket: &str, key: &str, content: &str) {
        let place = "<CreateBucketConfiguration><LocationConstraint>eu-central-1</LocationConstraint></CreateBucketConfiguration>";
        ask_moto("s3", &format!("PUT /{bucket}"), place);
        ask_moto("s3", &format!("PUT /{bucket}/{key}"), content);
    }

    /// Sets whether moto checks each signature and the role's rights. While it does, the lab can
    /// make no calls of its own.
    pub fn check_signatures(&self, is_on: bool) {
        self.account.lock().unwrap().is_checking = is_on;
        ask_moto(
            "moto",
            "POST /moto-api/reset-auth",
            if is_on { "0" } else { "inf" },
        );
    }

    pub fn secrets(&self) -> [String; 3] {
        let credentials = &self.account.lock().unwrap().credentials;
        [
            credentials["SecretAccessKey"].as_str().unwrap(),
            credentials["Token"].as_str().unwrap(),
            "session-of-the-lab",
        ]
        .map(str::to_owned)
    }
}

impl Drop for Aws {
    fn drop(&mut self) {
        self.moto.kill().and_then(|()| self.moto.wait()).unwrap();
    }
}

fn imds(request: &Request, account: &Account) -> (u16, Vec<u8>) {
    let host = request.host();
    let token = format!("session-of-the-lab-{}", account.token_generation);
    if request.line == "PUT /latest/api/token" {
        return match request.header("x-aws-ec2-metadata-token-ttl-seconds") {
            Some(_) => text(200, token),
            None => text(400, ""),
        };
    }
    if request.header("x-aws-ec2-metadata-token") != Some(&token) {
        return text(401, "");
    }
    if request.line == "GET /latest/user-data" {
        return account
            .user_data
            .clone()
            .map_or(text(404, ""), |bytes| (200, bytes));
    }

    match request.line.trim_start_matches("GET /latest/meta-data/") {
        "local-hostname" => text(
            200,
            format!("ip-10-77-0-{host}.eu-central-1.compute.internal"),
        ),
        "placement/region" => text(200, "eu-central-1"),
        "instance-id" => text(200, &account.instances[&host]),
        "iam/security-credentials/" => text(200, "node"),
        "iam/security-credentials/node" => text(200, &account.credentials),
        "autoscaling/target-lifecycle-state" => text(
            200,
            if account.terminating.contains(&host) {
                "Terminated"
            } else {
                "InService"
            },
        ),
        _ => text(404, ""),
    }
}

fn aws_api(request: &Request, account: &Mutex<Account>) -> (u16, Vec<u8>) {
    let mut account = account.lock().unwrap();
    if request.body.starts_with("Action=CompleteLifecycleAction&") {
        let wanted = format!(
            "AutoScalingGroupName=etcd&InstanceId={}&LifecycleHookName=quorumd&LifecycleActionResult=CONTINUE",
            account.instances[&request.host()]
        );
        if !request.body.ends_with(&wanted) || !account.terminating.contains(&request.host()) {
            return text(
                400,
                "<ErrorResponse><Error><Code>ValidationError</Code></Error></ErrorResponse>",
            );
        }
        account.released.insert(request.host());
        return text(
            200,
            "<CompleteLifecycleActionResponse><CompleteLifecycleActionResult/></CompleteLifecycleActionResponse>",
        );
    }
    // Asking for small pages changes the body, which would break the agent's signature.
    let body = if account.is_checking {
        request.body.clone()
    } else {
        request.body.replace("MaxResults=100", "MaxResults=2")
    };
    drop(account);
    http_with(MOTO, &request.line, &request.headers, &body).map_or_else(
        |error| text(502, error),
        |(status, reply)| text(status, reply),
    )
}
