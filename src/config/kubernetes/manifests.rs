//! The objects of `inlineManifests`.

use serde_json::Value as Json;

use crate::config::{documents::Documents, field::Field, problem::Problem};

/// Aliases can make a manifest far larger than its text.
const MAX_BYTES: usize = 16 << 20;

/// One object for the cluster.
#[derive(Clone, PartialEq)]
pub struct Object {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    pub namespace: Option<String>,
    /// All of it. As text it takes a fraction of the memory.
    pub json: String,
}

impl Object {
    /// `None` unless it has all that names an object.
    pub fn new(object: &Json) -> Option<Object> {
        let text = |value: &Json| {
            let text = value.as_str().filter(|text| !text.is_empty());
            text.map(str::to_owned)
        };
        Some(Object {
            api_version: text(&object["apiVersion"])?,
            kind: text(&object["kind"])?,
            name: text(&object["metadata"]["name"])?,
            namespace: text(&object["metadata"]["namespace"]),
            json: object.to_string(),
        })
    }
}

pub fn read(documents: &Documents, cluster: &Field) -> Result<Vec<Object>, Problem> {
    let mut texts = Vec::new();
    for manifest in cluster.get("inlineManifests")?.items()? {
        texts.push(manifest.get("contents")?);
    }
    for document in documents.all("KubeInlineManifestConfig") {
        texts.push(document.get("manifest")?);
    }

    let mut objects = Vec::new();
    let mut bytes = 0;
    for text in texts.iter().filter(|text| text.is_set()) {
        for node in text.embedded_documents()? {
            for object in objects_in(&text.embedded(&node))? {
                bytes += object.json.len();
                objects.push(object);
            }
            if bytes > MAX_BYTES {
                let limit = MAX_BYTES >> 20;
                return Err(text.problem(format!("the manifests may have at most {limit} MiB")));
            }
        }
    }
    Ok(objects)
}

/// A document is empty, an object, or a `List` of them.
fn objects_in(document: &Field) -> Result<Vec<Object>, Problem> {
    if !document.is_mapping() && document.is_present() {
        return Err(document.problem("this manifest is not a Kubernetes object"));
    }
    let kind = document.get("kind")?.text()?.unwrap_or_default();
    let items = document.get("items")?;
    let fields = if kind.ends_with("List") && items.is_list() {
        items.items()?
    } else {
        vec![document.clone()]
    };

    let mut objects = Vec::new();
    for field in fields {
        let Some(json) = field.object()? else {
            continue;
        };
        let cause = "this manifest needs an apiVersion, a kind and a metadata.name, all as text";
        objects.push(Object::new(&json).ok_or_else(|| field.problem(cause))?);
    }
    Ok(objects)
}
