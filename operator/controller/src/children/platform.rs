//! What kind of cluster this is, where that changes which pods it accepts.

use kube::Client;

const OPENSHIFT: &str = "security.openshift.io";
const AUTOPILOT: &str = "auto.gke.io";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Platform {
    /// It refuses node labels that are not on its list, and a GPU that no node selector names.
    GkeAutopilot,
    /// It gives each namespace its own range of users and groups, and refuses any other.
    OpenShift,
    #[default]
    Other,
}

impl Platform {
    /// By the APIs that it serves, which any account may list.
    pub async fn discover(client: &Client) -> Result<Self, kube::Error> {
        let groups = client.list_api_groups().await?.groups;
        if groups.iter().any(|group| group.name == OPENSHIFT) {
            return Ok(Self::OpenShift);
        }
        // GKE's Standard clusters can have the group too, for its other kinds.
        for version in groups.iter().filter(|group| group.name == AUTOPILOT).flat_map(|group| &group.versions) {
            let kinds = client.list_api_group_resources(&version.group_version).await?.resources;
            if kinds.iter().any(|kind| kind.name == "allowlistedworkloads") {
                return Ok(Self::GkeAutopilot);
            }
        }
        Ok(Self::Other)
    }
}
