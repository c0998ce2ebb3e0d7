//! Packets from a pcap or pcapng file.

use pcap_file::DataLink;
use pcap_file::pcap::PcapReader;
use pcap_file::pcapng::{Block, PcapNgReader};

use super::packets::{IPV4, IPV6};

const PCAPNG_MAGIC: [u8; 4] = [0x0a, 0x0d, 0x0d, 0x0a];
/// A loopback capture puts the address family before each packet, in numbers that differ by system.
const FAMILY_BYTES: usize = 4;
/// The numbers that Linux and OpenBSD give raw IP, and that some programs write to files unchanged.
const NATIVE_RAW: [u32; 2] = [12, 14];

#[derive(Debug, thiserror::Error)]
pub(super) enum CaptureError {
    #[error("not a pcap or pcapng file")]
    NotCapture,
    #[error("the capture is damaged or cut short after {0} packets")]
    Damaged(usize),
    #[error("the capture holds no packets")]
    Empty,
    #[error(
        "the capture's link type is {0:?}; only Ethernet, loopback, raw IP and Linux cooked captures can be run"
    )]
    LinkType(DataLink),
}

/// The packets, as Ethernet frames.
pub(super) fn frames(file: &[u8]) -> Result<Vec<Vec<u8>>, CaptureError> {
    let mut frames = Vec::new();
    if file.starts_with(&PCAPNG_MAGIC) {
        let mut reader = PcapNgReader::new(file).map_err(|_| CaptureError::Damaged(0))?;
        while let Some(block) = reader.next_block() {
            let (interface, data) = match block.map_err(|_| CaptureError::Damaged(frames.len()))?.0
            {
                Block::EnhancedPacket(packet) => (packet.interface_id, packet.data.into_owned()),
                Block::SimplePacket(packet) => (0, packet.data.into_owned()),
                _ => continue,
            };
            let interface = reader
                .interfaces()
                .get(interface as usize)
                .ok_or(CaptureError::Damaged(frames.len()))?;
            frames.push(frame(interface.linktype, &data)?);
        }
    } else {
        let mut reader = PcapReader::new(file).map_err(|_| CaptureError::NotCapture)?;
        let link = reader.header().datalink;
        while let Some(packet) = reader.next_raw_packet() {
            frames
                .push(frame(link, &packet.map_err(|_| CaptureError::Damaged(frames.len()))?.data)?);
        }
    }
    if frames.is_empty() { Err(CaptureError::Empty) } else { Ok(frames) }
}

/// A packet without an Ethernet header gets one with no addresses.
fn frame(link: DataLink, data: &[u8]) -> Result<Vec<u8>, CaptureError> {
    let bare = |start: usize| {
        let packet = data.get(start..).unwrap_or_default();
        let is_ipv6 = packet.first().is_some_and(|first| first >> 4 == 6);
        Ok([&[0; 12][..], &if is_ipv6 { IPV6 } else { IPV4 }.to_be_bytes(), packet].concat())
    };
    let (protocol, payload) = match link {
        DataLink::ETHERNET => return Ok(data.to_vec()),
        DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 => return bare(0),
        _ if NATIVE_RAW.contains(&link.into()) => return bare(0),
        DataLink::NULL | DataLink::LOOP => return bare(FAMILY_BYTES),
        DataLink::LINUX_SLL => (data.get(14..16), data.get(16..)),
        DataLink::LINUX_SLL2 => (data.get(..2), data.get(20..)),
        other => return Err(CaptureError::LinkType(other)),
    };
    Ok([&[0; 12], protocol.unwrap_or_default(), payload.unwrap_or_default()].concat())
}
