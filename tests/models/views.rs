//! Chains of tensor views against a list of the elements that each should reach.

use arbitrary::{Result, Unstructured};
use device_arena::{Arena, Tensor, WrappedDevice};

/// Every index of `dims`, in row-major order.
fn indices(dims: &[usize]) -> Vec<Vec<usize>> {
    dims.iter().fold(vec![vec![]], |heads, &dim| {
        heads
            .iter()
            .flat_map(|head| (0..dim).map(move |last| [&head[..], &[last]].concat()))
            .collect()
    })
}

fn elements(view: &Tensor<'_, u32>, index_of: impl Fn(&mut [usize]), dims: &[usize]) -> Vec<u32> {
    let element = |mut index: Vec<usize>| {
        index_of(&mut index);
        *view.get(&index).unwrap()
    };
    indices(dims).into_iter().map(element).collect()
}

pub fn check(input: &mut Unstructured) -> Result<()> {
    let dims: Vec<usize> = (0..input.int_in_range(1..=4)?)
        .map(|_| input.int_in_range(1..=4))
        .collect::<Result<_>>()?;
    let arena = Arena::new(WrappedDevice::from_vec(vec![0; 4096]));
    let mut whole = arena.empty::<u32>(&dims).unwrap();
    let mut expected: Vec<u32> = (1..=whole.len() as u32).collect();
    whole.copy_from_host(&expected).unwrap();

    let mut view = whole.view_mut();
    for _ in 0..input.int_in_range(0..=5)? {
        let mut dims = view.dims().to_vec();
        let (a, b) = (input.choose_index(dims.len())?, input.choose_index(dims.len())?);
        match input.int_in_range(0..=2)? {
            0 => {
                let (cut, first) = (input.int_in_range(0..=dims[a])?, input.arbitrary()?);
                dims[a] = if first { cut } else { dims[a] - cut };
                expected = elements(&view, |index| index[a] += if first { 0 } else { cut }, &dims);
                let (before, after) = view.split_at(a, cut).unwrap();
                view = if first { before } else { after };
            }
            1 => {
                dims.swap(a, b);
                expected = elements(&view, |index| index.swap(a, b), &dims);
                view = view.transpose(a, b).unwrap();
            }
            _ => {
                let factor = *input.choose(&[1, 2, 3, dims[a].max(1)])?;
                if dims[a].is_multiple_of(factor) {
                    dims[a] /= factor;
                    let splits = input.arbitrary()?;
                    if splits {
                        dims.insert(a, factor)
                    } else {
                        dims[b] *= factor
                    }
                    let possible = view.view().reshape(&dims).is_ok();
                    assert!(possible || !(splits || view.shape().is_contiguous()));
                    view = if possible { view.reshape(&dims).unwrap() } else { view };
                }
            }
        }
        assert_eq!(elements(&view, |_| {}, view.dims()), expected);
        assert_eq!(view.to_vec().unwrap(), expected);
    }

    let mut copy = arena.empty::<u32>(view.dims()).unwrap();
    copy.copy_from(&view).unwrap();
    assert_eq!(copy.as_slice().unwrap(), expected);
    view.zero().unwrap();
    for (was, &now) in (1..).zip(whole.as_slice().unwrap()) {
        assert_eq!(now, if expected.contains(&was) { 0 } else { was });
    }
    Ok(())
}
