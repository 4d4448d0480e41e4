//! Which addresses are on the public internet, by IANA's registries of special-purpose addresses.

use std::net::{IpAddr, Ipv4Addr};

pub fn is_public(address: IpAddr) -> bool {
    let address = match address.to_canonical() {
        IpAddr::V4(address) => return is_public_v4(address),
        IpAddr::V6(address) => address,
    };
    match address.segments() {
        // NAT64 reaches the IPv4 address in the last bits.
        [0x64, 0xff9b, 0, 0, 0, 0, ..] => {
            is_public_v4(Ipv4Addr::from_bits(address.to_bits() as u32))
        }
        // Teredo and other protocols, documentation, and 6to4.
        [0x2001, 0..0x200 | 0xdb8, ..] | [0x3fff, 0..0x1000, ..] | [0x2002, ..] => false,
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}

fn is_public_v4(address: Ipv4Addr) -> bool {
    let is_reserved = matches!(
        address.octets(),
        // "This network" (0.0.0.0/8), and everything from multicast upward.
        [0 | 224.., ..]
            // Carriers' shared space, protocols, 6to4 relays, and benchmarking.
            | [100, 64..128, ..]
            | [192, 0, 0, _]
            | [192, 88, 99, _]
            | [198, 18 | 19, ..]
            // Azure's platform address, which its machines alone can reach.
            | [168, 63, 129, 16]
    );
    let is_local = address.is_private() || address.is_loopback() || address.is_link_local();
    !(is_reserved || is_local || address.is_documentation())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_edges_of_each_range() {
        let special = "0.0.0.0 0.255.255.255 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 \
            127.0.0.1 127.255.255.255 168.63.129.16 169.254.0.0 169.254.255.255 172.16.0.0 \
            172.31.255.255 192.0.0.255 192.0.2.1 192.88.99.1 192.168.0.0 198.18.0.0 198.19.255.255 \
            198.51.100.1 203.0.113.1 224.0.0.0 240.0.0.0 255.255.255.255 :: ::1 ::10.0.0.1 \
            ::ffff:10.0.0.1 ::ffff:127.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 100::1 2001::1 \
            2001:1ff::1 2001:db8::1 2002:a00:1::1 3fff:fff::1 5f00::1 fc00::1 fdff::1 fe80::1 \
            fec0::1 ff02::1";
        let public = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 \
            128.0.0.0 169.253.255.255 169.255.0.0 172.15.255.255 172.32.0.0 192.0.1.0 192.169.0.0 \
            198.17.255.255 198.20.0.0 223.255.255.255 ::ffff:11.0.0.0 64:ff9b::11.0.0.0 2001:200::1 \
            2001:db9::1 2003::1 2a00::1";
        for (addresses, expected) in [(special, false), (public, true)] {
            for address in addresses.split_whitespace() {
                assert_eq!(is_public(address.parse().unwrap()), expected, "{address}");
            }
        }
    }
}
