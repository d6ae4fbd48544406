//! A message to one gate, whose bulk is encoded once for all gates.

use gate_protocol::wire::{self, down};
use prost::Message;
use prost::bytes::{BufMut, Bytes};

/// Protobuf reads two messages in a row as one, merged. So `grants` simply follows `own`.
#[derive(Debug)]
pub struct Frame {
    own: wire::Down,
    grants: Grants,
}

/// An update that has nothing but its grants, encoded.
#[derive(Clone, Debug, Default)]
pub(super) struct Grants(Bytes);

impl Grants {
    pub(super) fn encode(grants: Vec<wire::Grant>) -> Self {
        let update = down::Kind::Update(wire::Update { grants, ..Default::default() });
        Self(wire::Down { kind: Some(update) }.encode_to_vec().into())
    }
}

impl Frame {
    pub(super) fn update(update: wire::Update, grants: Grants) -> Self {
        Self { grants, ..down::Kind::Update(update).into() }
    }

    pub fn is_hold(&self) -> bool {
        matches!(self.own.kind, Some(down::Kind::Hold(_)))
    }

    pub fn encode(&self, buffer: &mut impl BufMut) -> Result<(), prost::EncodeError> {
        self.own.encode(buffer).map(|()| buffer.put_slice(&self.grants.0))
    }

    /// What the gate reads.
    #[cfg(feature = "fixtures")]
    pub fn read(&self) -> wire::Down {
        let mut bytes = Vec::new();
        self.encode(&mut bytes).expect("a vector has room");
        wire::Down::decode(&*bytes).expect("a frame is a message")
    }
}

impl From<down::Kind> for Frame {
    fn from(kind: down::Kind) -> Self {
        Self { own: wire::Down { kind: Some(kind) }, grants: Grants::default() }
    }
}
