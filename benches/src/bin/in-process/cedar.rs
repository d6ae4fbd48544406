//! Cedar at its quickest: one policy, one entity, and a request that was built beforehand.

use std::hint::black_box;

use cedar_policy::{Authorizer, Context, Decision, Entities, EntityUid, PolicySet, Request};

use crate::case::Case;

const POLICY: &str = r#"permit(principal, action == Action::"generate", resource)
    when { !principal.revoked && principal.models.contains(resource) };"#;
const GRANT: &str = r#"[{ "uid": { "type": "Grant", "id": "agent" }, "parents": [], "attrs": {
    "revoked": false, "models": [{ "__entity": { "type": "Model", "id": "model" } }] } }]"#;

pub fn case() -> Case<'static> {
    let policies: PolicySet = POLICY.parse().expect("a policy");
    let entities = Entities::from_json_str(GRANT, None).expect("an entity");
    let [grant, action, model] =
        [r#"Grant::"agent""#, r#"Action::"generate""#, r#"Model::"model""#]
            .map(|name| name.parse::<EntityUid>().expect("a name"));
    let request = Request::new(grant, action, model, Context::empty(), None).expect("a request");
    let authorizer = Authorizer::new();
    Case::of("Cedar with one policy", move || {
        let response = authorizer.is_authorized(black_box(&request), &policies, &entities);
        assert_eq!(response.decision(), Decision::Allow);
    })
}
