//! Protobuf for a gate's stream, in which what goes down is partly encoded already.

use gate_protocol::wire::Up;
use plane::Frame;
use tonic::Status;
use tonic::codec::{Codec, EncodeBuf, Encoder};
use tonic_prost::ProstDecoder;

pub(super) struct FeedCodec;

impl Codec for FeedCodec {
    type Encode = Frame;
    type Decode = Up;
    type Encoder = Self;
    type Decoder = ProstDecoder<Up>;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstDecoder::default()
    }
}

impl Encoder for FeedCodec {
    type Item = Frame;
    type Error = Status;

    fn encode(&mut self, frame: Frame, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        frame.encode(buffer).map_err(|error| Status::internal(error.to_string()))
    }
}
