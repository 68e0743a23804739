//! Where a node that booted over the network keeps its state: `machine.install`, or from Talos 1.14
//! on an `UnattendedInstallConfig`.

use super::{
    documents::Documents,
    field::Field,
    network::expression::parse_disk_path,
    problem::{Problem, shown},
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Install {
    pub disk: Option<String>,
    pub wipe: bool,
    /// Names a way of choosing the disk that quorumd does not read. In Talos a selector outranks
    /// `disk`, which may then be a default that names the wrong disk.
    pub unread_selector: Option<String>,
}

pub fn read(documents: &Documents, legacy: &Field) -> Result<Install, Problem> {
    let [disk, wipe, selector] = legacy.pick(["disk", "wipe", "diskSelector"])?;
    let old = Install {
        disk: disk.text()?.map(str::to_owned),
        wipe: wipe.flag()?.unwrap_or(false),
        unread_selector: selector.is_present().then(|| selector.path().to_owned()),
    };
    let new = legacy.or_refuse(read_document(documents, &old));
    Ok(new.unwrap_or(old))
}

fn read_document(documents: &Documents, old: &Install) -> Result<Option<Install>, Problem> {
    let Some(document) = documents.single("UnattendedInstallConfig")? else {
        return Ok(None);
    };
    if *old != Install::default() {
        return Err(document.problem("machine.install names a disk too; remove one of the two"));
    }

    let [selector, wipe] = document
        .get("provisioning")?
        .pick(["diskSelector", "wipe"])?;
    let expression = selector.get("match")?;
    let text = expression.required_text()?;
    let mut install = Install {
        disk: parse_disk_path(text),
        // Talos wipes by default. Here a disk that holds anything is wiped only if that is asked for.
        wipe: wipe.flag()?.unwrap_or(false),
        unread_selector: None,
    };
    if install.disk.is_none() {
        expression.warn(
            r#"skipped: only disk.dev_path == "PATH" is read, so a node that boots by PXE will not install"#,
        );
        install.unread_selector = Some(format!("the disk selector {}", shown(text)));
    }
    Ok(Some(install))
}
