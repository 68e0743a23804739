//! The variant of the image that has Kubernetes's programs.

use std::{fs, sync::Arc, time::Instant};

use lab::{ControlPlane, Guest, Hardware, Image, Lab, PROGRAMS, Signer, founding, run};

use crate::{
    upgrades::{configured, quorumd, status, upgrade},
    variants::Variant,
};

/// One guest, since an emulated API server takes both cores.
pub struct Cluster {
    guest: Guest,
    kube: ControlPlane,
    signer: Signer,
}

fn config(kube: &ControlPlane, signer: &Signer, boot_timeout: u64) -> String {
    kube.config_text("", &(founding(&[1]) + &signer.trusted(boot_timeout)))
}

impl Cluster {
    pub fn answer_kubectl(lab: &Arc<Lab>, image: &Image) -> Cluster {
        let (mut kube, signer) = (ControlPlane::new(lab), Signer::new(lab));
        let hardware = Hardware {
            has_kubernetes: true,
            ..Hardware::VIRTIO
        };
        let mut guest = configured(image, 1, hardware, &config(&kube, &signer, 600));
        guest.give_shell();
        let started = Instant::now();
        guest.start();
        run(&mut quorumd(&guest, "health --wait 10m")).succeeds();
        println!("Kubernetes is ready after {:.0?}", started.elapsed());

        kube.kubeconfig = lab.dir.join("kubeconfig");
        guest
            .talosctl(&format!("kubeconfig {}", kube.kubeconfig.display()))
            .succeeds();
        let cluster = Cluster {
            guest,
            kube,
            signer,
        };
        cluster.kubectl("create deployment web --image=none");
        cluster.kubectl(
            "wait pod -l app=web --for=jsonpath={.status.conditions[0].reason}=Unschedulable",
        );
        cluster.kubectl("get secret -n kube-system bootstrap-token-abcdef");
        cluster.has_unprivileged_programs();
        cluster
    }

    fn kubectl(&self, words: &str) -> String {
        self.guest
            .until(words, || self.kube.kubectl(self.guest.address(), words))
    }

    fn has_unprivileged_programs(&self) {
        for (program, user) in PROGRAMS.into_iter().zip(60601..) {
            let folder = format!("/proc/$(cut -d' ' -f1 /run/quorumd/kubernetes/{program}.stat)");
            let facts = self.guest.shell(&format!("cat {folder}/status"));
            assert!(
                facts.contains(&format!("Uid:\t{user}\t{user}\t{user}")),
                "{facts}"
            );
            assert!(facts.contains("CapEff:\t0000000000000000"), "{facts}");
            assert_eq!(
                self.guest.shell(&format!("cat {folder}/oom_score_adj")),
                "0"
            );
        }
    }

    /// The plain image is one on which Kubernetes does not come up.
    pub fn upgrades(&self, lab: &Lab) {
        let built = Image::file_for("kubernetes-amd64", "bundle");
        upgrade(
            &self.guest,
            &Variant::Good.signed_from(&built, lab, &self.signer),
        )
        .succeeds();
        assert_eq!(status(&self.guest)["slots"]["slot"], "b");
        self.kube
            .kubectl(self.guest.address(), "get deployment web")
            .unwrap();

        let impatient = lab.file("config.yaml", config(&self.kube, &self.signer, 40));
        run(&mut quorumd(
            &self.guest,
            &format!("apply {}", impatient.display()),
        ))
        .succeeds();
        let plain = self.signer.sign(fs::read(Image::file("bundle")).unwrap());
        upgrade(&self.guest, &plain).fails_with("there is no kube-apiserver");
        assert_eq!(status(&self.guest)["slots"]["slot"], "b");
        self.kubectl("get deployment web");
    }
}
