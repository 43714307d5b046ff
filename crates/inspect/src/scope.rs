//! kubectl's `-n` and `-A`.

use diskmoor_types::is_object_name;

#[derive(clap::Args)]
pub struct Scope {
    /// Look in this namespace
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    namespace: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
}

impl Scope {
    /// The namespace to look in, or `None` for all. As for kubectl, `-A` overrides `-n`.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|_| !self.all_namespaces)
    }
}

fn namespace(text: &str) -> Result<String, String> {
    let valid = text.len() <= 63 && !text.contains('.') && is_object_name(text);
    valid.then(|| text.into()).ok_or_else(|| "a namespace has up to 63 lower-case letters, digits and hyphens".into())
}
