//! A model's folder with damaged files: what opens can be read to the last byte.

use arbitrary::{Result, Unstructured};
use device_arena::Checkpoint;

const HEADER: &str = r#"{"a":{"dtype":"F32","shape":[1,2],"data_offsets":[0,8]},"b":{"dtype":"F4","shape":[4],"data_offsets":[8,10]}}"#;
const INDEX: &str = r#"{"weight_map":{"a":"1.safetensors","b":"./1.safetensors"}}"#;

fn damaged(text: &str, input: &mut Unstructured) -> Result<Vec<u8>> {
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..input.int_in_range(0..=2)? {
        let start = input.choose_index(bytes.len())?;
        let len = input.int_in_range(0..=20)?.min(input.len());
        bytes.splice(start..start + 1, input.bytes(len)?.iter().copied());
    }
    Ok(bytes)
}

pub fn check(input: &mut Unstructured) -> Result<()> {
    let (header, index) = (damaged(HEADER, input)?, damaged(INDEX, input)?);
    let shard = [&header.len().to_le_bytes()[..], &header, &[7; 10]].concat();
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("1.safetensors"), shard).unwrap();
    std::fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
    // SAFETY: nothing else has the files.
    let Ok(checkpoint) = (unsafe { Checkpoint::map(folder.path()) }) else { return Ok(()) };
    for name in checkpoint.names() {
        let tensor = checkpoint.tensor(name).unwrap();
        let expected = vec![7; checkpoint.shape(name).unwrap().byte_len()];
        assert_eq!(tensor.block().unwrap().as_slice().unwrap(), expected);
    }
    Ok(())
}
