//! Generated packets: mostly well-formed, between few addresses so that lookups hit, and with the
//! numbers that the program compares things to.

use fastrand::Rng;

pub(super) const IPV4: u16 = 0x0800;
pub(super) const IPV6: u16 = 0x86dd;
pub(super) const VLAN: u16 = 0x8100;
const OUTER_VLAN: u16 = 0x88a8;
const ARP: u16 = 0x0806;
pub(super) const ETHERNET_BYTES: usize = 14;

const ICMP: u8 = 1;
const IP_IN_IP: u8 = 4;
const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMPV6: u8 = 58;
/// Hop-by-hop options, routing, fragment and destination options.
const IPV6_EXTENSIONS: [u8; 4] = [0, 43, 44, 60];

const PORTS: [u16; 10] = [0, 22, 23, 53, 80, 443, 4789, 8080, 40_000, 65_535];
/// SYN, SYN with ACK, ACK, PSH with ACK, FIN with ACK, and RST.
const TCP_FLAGS: [u8; 6] = [0x02, 0x12, 0x10, 0x18, 0x11, 0x04];
const HOSTS: u8 = 6;

pub(super) fn generate(constants: &[u32], count: usize, seed: u64) -> Vec<Vec<u8>> {
    let mut generator = Generator { rng: Rng::with_seed(seed), constants };
    (0..count).map(|_| generator.frame()).collect()
}

struct Generator<'a> {
    rng: Rng,
    constants: &'a [u32],
}

impl Generator<'_> {
    fn frame(&mut self) -> Vec<u8> {
        let mut frame = [self.hardware_address(), self.hardware_address()].concat();
        for tag in
            [OUTER_VLAN, VLAN].into_iter().skip(self.pick(&[0, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2]))
        {
            frame.extend([tag, self.number(&[1, 100])].map(u16::to_be_bytes).concat());
        }
        let (protocol, payload) = match self.rng.u8(..20) {
            0..12 => (IPV4, self.ipv4()),
            12..18 => (IPV6, self.ipv6()),
            18 => (ARP, [&[0, 1, 8, 0, 6, 4, 0, 1], &*self.bytes(20)].concat()),
            _ => (self.number(&[0x88cc, 0x8847]), self.payload()),
        };
        frame.extend(protocol.to_be_bytes());
        frame.extend(payload);
        match self.rng.u8(..10) {
            0 => frame.truncate(self.rng.usize(ETHERNET_BYTES..=frame.len().min(96))),
            1 => {
                let position = self.rng.usize(..frame.len().min(64));
                frame[position] = self.rng.u8(..);
            }
            _ => {}
        }
        frame
    }

    fn ipv4(&mut self) -> Vec<u8> {
        let (protocol, payload) = self.transport(ICMP);
        let option_words = self.pick(&[0, 0, 0, 0, 0, 0, 1, 10]);
        let length = 20 + 4 * u16::from(option_words) + payload.len() as u16;
        let fragment = self.pick(&[0, 0, 0x4000, 0x4000, 0x4000, 0x4000, 0x2000, 0x00b9]);
        let mut header = vec![0x45 + option_words, self.pick(&[0, 0, 0x10, 0xb8])];
        header.extend([length, self.rng.u16(..), fragment].map(u16::to_be_bytes).concat());
        header.extend([self.pick(&[0, 1, 64, 64, 64, 255]), protocol, 0, 0]);
        header.extend([self.ipv4_address(), self.ipv4_address()].concat());
        header.resize(header.len() + 4 * usize::from(option_words), 1);
        let sum = checksum(&header);
        header[10..12].copy_from_slice(&sum.to_be_bytes());
        [header, payload].concat()
    }

    fn ipv6(&mut self) -> Vec<u8> {
        let (mut protocol, mut payload) = self.transport(ICMPV6);
        while self.rng.u8(..6) == 0 {
            payload.splice(..0, [protocol, 0, 0, 0, 0, 0, 0, 0]);
            protocol = self.pick(&IPV6_EXTENSIONS);
        }
        let mut header = vec![0x60, 0, 0, self.rng.u8(..)];
        header.extend((payload.len() as u16).to_be_bytes());
        header.extend([protocol, self.pick(&[1, 64, 64, 255])]);
        for _ in 0..2 {
            header.extend(
                (0x2001_0db8_u128 << 96 | u128::from(self.rng.u8(1..=HOSTS))).to_be_bytes(),
            );
        }
        [header, payload].concat()
    }

    fn transport(&mut self, control: u8) -> (u8, Vec<u8>) {
        let payload = self.payload();
        let ports = [self.number(&PORTS), self.number(&PORTS)].map(u16::to_be_bytes).concat();
        let (protocol, header) = match self.rng.u8(..20) {
            0..8 => (
                TCP,
                [&ports, &*self.bytes(8), &[0x50, self.pick(&TCP_FLAGS)], &self.bytes(4), &[0, 0]]
                    .concat(),
            ),
            8..16 => (
                UDP,
                [&ports[..], &(8 + payload.len() as u16).to_be_bytes(), &self.bytes(2)].concat(),
            ),
            16..18 => (control, [&[self.pick(&[0, 3, 8, 128, 135]), 0], &*self.bytes(6)].concat()),
            18 => return (IP_IN_IP, self.ipv4()),
            _ => (self.number(&[47, 50, 132]) as u8, ports),
        };
        (protocol, [header, payload].concat())
    }

    fn payload(&mut self) -> Vec<u8> {
        let longest = self.pick(&[8, 64, 64, 64, 200, 1400]);
        let length = self.rng.usize(..=longest);
        self.bytes(length)
    }

    fn hardware_address(&mut self) -> [u8; 6] {
        match self.rng.u8(..=HOSTS) {
            0 => [0xff; 6],
            host => [2, 0x11, 0x22, 0x33, 0x84, host],
        }
    }

    fn ipv4_address(&mut self) -> [u8; 4] {
        match self.constant().filter(|&constant| constant > 0xffff) {
            Some(constant) if self.rng.bool() => constant.to_le_bytes(),
            Some(constant) => constant.to_be_bytes(),
            None => [self.pick(&[10, 192]), 0, 2, self.rng.u8(1..=HOSTS)],
        }
    }

    /// One of the usual values of a 16-bit field, or one of the program's in either byte order.
    fn number(&mut self, usual: &[u16]) -> u16 {
        match self.constant() {
            Some(constant) if self.rng.bool() => constant as u16,
            Some(constant) => (constant as u16).swap_bytes(),
            None => self.pick(usual),
        }
    }

    fn constant(&mut self) -> Option<u32> {
        (!self.constants.is_empty() && self.rng.u8(..3) == 0).then(|| self.pick(self.constants))
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn bytes(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.rng.fill(&mut bytes);
        bytes
    }
}

fn checksum(header: &[u8]) -> u16 {
    let sum: u32 =
        header.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum();
    let sum = (sum & 0xffff) + (sum >> 16);
    !(sum + (sum >> 16)) as u16
}
