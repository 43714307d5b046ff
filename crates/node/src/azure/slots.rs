//! Estimates how many data disks a VM size takes, until the controller has passed on the cloud's number. The metadata does
//! not say, but within a family it follows from the name.
//!
//! Where sizes of one family differ, the rule takes the lowest: a count that is too high strands pods.

const UNKNOWN: u32 = 16;

pub fn of_size(size: &str) -> u32 {
    by_family(&size.to_lowercase()).unwrap_or(UNKNOWN)
}

/// A name is like `standard_e16-4ads_v5`: the family, a number that is mostly the vCPUs, features, and the version.
fn by_family(size: &str) -> Option<u32> {
    let name = size.strip_prefix("standard_").or(size.strip_prefix("basic_"))?;
    let (family, rest) = name.split_at(name.find(|c: char| c.is_ascii_digit())?);
    let number: u16 = rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
    let number = u32::from(number);
    let version = rest.split('_').find_map(|part| part.strip_prefix('v')?.parse().ok()).unwrap_or(1);
    Some(match (family, version) {
        _ if number == 0 => 1,
        ("a", 2) if rest.contains("web") => 2,
        ("a", 1) if size.starts_with("basic_") || number <= 4 => 1 << number.min(4),
        ("a", 1) => 1 << (number - 3).min(5),
        // In the oldest families the number is a model: 1 to 5, and 11 to 15 with more memory.
        ("d" | "ds", 1 | 2) if number <= 15 => (2 << (number % 10 + number / 10)).min(64),
        ("g" | "gs", 1) if number <= 5 => (4 << number).min(64),
        ("f" | "l", 1) => (4 * number).min(64),
        ("dc", 1 | 2) | ("m", 1) => number.min(64),
        ("dc", 3) => (4 * number).min(32),
        ("b", 1) | ("l", 4) if number == 12 => 16,
        ("ec", 7) if number == 32 => 48,
        ("m", _) => (1 << number.ilog2()).clamp(4, 64),
        ("hb" | "hc", 1) => 4,
        ("h" | "hb" | "hx", _) => 32,
        ("nc" | "nd" | "nv", 1) | ("nc" | "nv", 2 | 3) => number.clamp(8, 32),
        ("nc", 6) => (number / 32).clamp(1, 2),
        // Here the GPU's model, V710, stands before the version.
        ("nv", 710) => number.div_ceil(2),
        ("nv", 4 | 5) => (number * 2 / 3).clamp(4, 32),
        _ if family.starts_with('n') => {
            if number < 48 {
                8
            } else {
                16
            }
        }
        // AMD's sizes, marked by an `a`, gained their slots one version after the others.
        ("d" | "e", 6) if rest.contains('a') => (2 * number).min(32),
        ("d" | "e", 7) if rest.contains("an") => (2 * number).min(32),
        ("dc" | "ec", 6) if !rest.contains('e') => (2 * number).min(32),
        // An F size's vCPU is a whole core, and counts twice.
        ("f", 7..) if rest.contains('a') => of_nvme_size(2 * number, 7),
        ("d" | "e", 7..) if !rest.contains(['n', 'p', 'b']) => of_nvme_size(number, 7),
        ("f", 6) if !rest.contains('a') => of_nvme_size(number, 6),
        ("d" | "e" | "dc" | "ec", 6..) | ("f", 7..) | ("fx", 2) => of_nvme_size(number, 6),
        ("l", 4..) if !rest.contains('a') || version >= 5 => of_nvme_size(number, 6),
        ("a", 2) | ("b" | "d" | "dc" | "e" | "ec" | "f" | "fx" | "l", _) => (2 * number).min(32),
        _ => number.min(UNKNOWN),
    })
}

/// The count of most sizes from version 6 on. From version 7, two of them have two slots more.
fn of_nvme_size(vcpus: u32, version: u32) -> u32 {
    match (vcpus, version) {
        (2, 7..) => 10,
        (8, 7..) => 26,
        (1, _) => 4,
        (2, _) => 8,
        (3..32, _) => (3 * vcpus).min(48),
        _ => 64,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slot_count_follows_from_the_size_and_is_at_most_16_where_it_does_not() {
        let sizes = [
            ("Standard_D2s_v3", 4),
            ("Standard_D8ds_v5", 16),
            ("STANDARD_E96AS_V5", 32),
            ("Standard_E16-4ads_v5", 32),
            ("Standard_DS2_v2", 8),
            ("Standard_D5_v2", 64),
            ("Standard_DS11-1_v2", 8),
            ("Standard_D15_v2", 64),
            ("Standard_D2s_v6", 8),
            ("Standard_D16s_v6", 48),
            ("Standard_D16as_v6", 32),
            ("Standard_E20s_v7", 48),
            ("Standard_D2s_v7", 10),
            ("Standard_F4as_v7", 26),
            ("Standard_DC2es_v6", 8),
            ("Standard_A4web_v2", 2),
            ("Standard_L8s_v4", 24),
            ("Standard_B1s", 2),
            ("Standard_F4s", 16),
            ("Standard_NC24ads_A100_v4", 8),
            ("Standard_NC4as_T4_v3", 8),
            ("Standard_NV6ads_A10_v5", 4),
            ("Standard_NV4ads_V710_v5", 2),
            ("Standard_HB60rs", 4),
            ("Standard_M8ms_v2", 8),
            ("Standard_M48s_v2", 32),
            ("Standard_D8ans_v7", 16),
            ("Standard_A0", 1),
            ("Standard_A6", 8),
            ("Basic_A3", 8),
            ("Standard_Z4_v9", 4),
            ("Standard_D99999999999_v5", 16),
            ("", 16),
        ];
        assert_eq!(sizes.map(|(size, _)| (size, of_size(size))), sizes);
    }
}
