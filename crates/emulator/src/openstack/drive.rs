//! What a guest can learn about itself, and the config drive that holds it: an ISO 9660 image with Rock Ridge and
//! Joliet names, as Nova's `mkisofs -J -r` makes.

use serde_json::{Value, json};

use super::{PROJECT_ID, model::ServerRow};

pub(super) const LABEL: &str = "config-2";
const PATH: [&str; 3] = ["openstack", "latest", "meta_data.json"];
const SHORT_PATH: [&str; 3] = ["OPENSTACK", "LATEST", "META_DATA.JSON;1"];

const SECTOR: usize = 2048;
/// The sector at which the three descriptors start. Each of the two trees then has two path tables and three folders.
const DESCRIPTORS: usize = 16;
const TREES: [usize; 2] = [19, 24];
const CONTENT: usize = 29;

pub(super) fn meta_data(server: &ServerRow) -> Value {
    json!({
        "uuid": server.id,
        "name": server.spec.name,
        "hostname": format!("{}.novalocal", server.spec.name),
        "availability_zone": server.spec.zone,
        "project_id": PROJECT_ID,
        "launch_index": 0,
        "devices": [],
        "dedicated_cpus": [],
    })
}

pub(super) fn image(server: &ServerRow) -> Vec<u8> {
    let content = meta_data(server).to_string();
    let sectors = CONTENT + content.len().div_ceil(SECTOR);
    let mut image = vec![0; sectors * SECTOR];
    let mut put = |sector: usize, offset: usize, bytes: &[u8]| {
        image[sector * SECTOR + offset..][..bytes.len()].copy_from_slice(bytes);
    };
    put(CONTENT, 0, content.as_bytes());
    put(DESCRIPTORS + 2, 0, b"\xffCD001\x01");
    for (index, tables) in TREES.into_iter().enumerate() {
        let (joliet, root, descriptor) = (index == 1, tables + 2, DESCRIPTORS + index);
        let spell = |text: &str| match joliet {
            true => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            false => text.as_bytes().to_vec(),
        };
        let names = if joliet { PATH } else { SHORT_PATH }.map(spell);
        let extension = |bytes: Vec<u8>| if joliet { Vec::new() } else { bytes };

        let (mut little, mut big) = (Vec::new(), Vec::new());
        for (depth, name) in [&[0][..], &names[0], &names[1]].into_iter().enumerate() {
            let (place, parent) = (both(root + depth, 4), both(depth.max(1), 2));
            let (head, padding) = ([name.len() as u8, 0], &[0][..name.len() % 2]);
            little.extend([&head, &place[..4], &parent[..2], name, padding].concat());
            big.extend([&head, &place[4..], &parent[2..], name, padding].concat());

            let (sector, length) = if depth == 2 { (CONTENT, content.len()) } else { (root + depth + 1, SECTOR) };
            let long_name = [b"NM", &[5 + PATH[depth].len() as u8, 1, 0][..], PATH[depth].as_bytes()].concat();
            let announcement =
                if depth == 0 { &b"SP\x07\x01\xbe\xef\0ER\x12\x01\x0a\0\0\x01RRIP_1991A"[..] } else { &[] };
            let folder = [
                entry(root + depth, SECTOR, &[0], &extension([announcement, &mode(true)].concat())),
                entry(root + depth.saturating_sub(1), SECTOR, &[1], &extension(mode(true))),
                entry(sector, length, &names[depth], &extension([mode(depth < 2), long_name].concat())),
            ];
            put(root + depth, 0, &folder.concat());
        }
        put(tables, 0, &little);
        put(tables + 1, 0, &big);

        put(descriptor, 0, &[&[1 + index as u8], &b"CD001\x01"[..]].concat());
        put(descriptor, 40, &spell(&format!("{LABEL:32}"))[..32]);
        put(descriptor, 80, &both(sectors, 4));
        put(descriptor, 88, if joliet { b"%/E" } else { b"" });
        put(descriptor, 120, &[both(1, 2), both(1, 2), both(SECTOR, 2), both(little.len(), 4)].concat());
        put(descriptor, 140, &both(tables, 4)[..4]);
        put(descriptor, 148, &both(tables + 1, 4)[4..]);
        put(descriptor, 156, &entry(root, SECTOR, &[0], &[]));
        put(descriptor, 881, &[1]);
    }
    image
}

/// A number of `width` bytes, in both byte orders.
fn both(number: usize, width: usize) -> Vec<u8> {
    let little = &number.to_le_bytes()[..width];
    little.iter().chain(little.iter().rev()).copied().collect()
}

/// Rock Ridge's mode, link count, owner and group.
fn mode(folder: bool) -> Vec<u8> {
    let numbers = [if folder { 0o040_555 } else { 0o100_444 }, 1, 0, 0];
    [b"PX\x24\x01".to_vec(), numbers.map(|number| both(number, 4)).concat()].concat()
}

/// A directory record, dated 1970.
fn entry(sector: usize, length: usize, name: &[u8], extension: &[u8]) -> Vec<u8> {
    let flags = if sector == CONTENT { 0 } else { 2 };
    let middle = [70, 1, 1, 0, 0, 0, 0, flags, 0, 0, 1, 0, 0, 1, name.len() as u8];
    let mut entry = [&[0, 0], &both(sector, 4)[..], &both(length, 4), &middle].concat();
    for part in [name, extension] {
        entry.extend(part);
        entry.resize(entry.len().next_multiple_of(2), 0);
    }
    entry[0] = entry.len() as u8;
    entry
}
