//! PyTorch's kernels, done on the host. Its wheel holds no PTX for the interpreter.
//!
//! A kernel is known by its C++ name, which also gives the types of its arguments. What the arguments mean is that of
//! the release that `tests/setup` pins, and `tests/programs/torch/kernels.py` checks it against PyTorch's CPU kernels.
//! Each file of kernels has a `prepare`, which copies the arguments at the launch and returns the work for the stream.
//! The arithmetic is in double precision, rounded when it is stored.

mod blas;
mod copies;
mod cxx;
mod elementwise;
mod foreach;
mod functor;
mod indexing;
mod layers;
mod offsets;
mod random;
mod reduce;
mod symbols;
mod tensor;

use crate::device;
use crate::stream::Stream;
use cxx::{Object, Type};
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, Once};
use std::time::Duration;
use tensor::{Address, Dtype, Tensor};

type Work = Box<dyn Fn() + Send + Sync>;

/// What is known of each kernel that was launched, by the address of its stub. `None` is a kernel of another library.
static KERNELS: Mutex<BTreeMap<usize, Option<Arc<Kernel>>>> = Mutex::new(BTreeMap::new());
static STRICT: LazyLock<bool> = LazyLock::new(|| device::setting("VGPU_STRICT", 0) != 0);
static EXTRA_MICROS: LazyLock<i32> = LazyLock::new(|| device::setting("VGPU_KERNEL_US", 0));
/// Names run to thousands of characters, and this many tell what a kernel does.
const SHOWN_CHARACTERS: usize = 300;

pub struct Kernel {
    name: Type,
    warned: Once,
}

/// A launch, while the launching call lasts.
struct Call {
    kernel: Type,
    grid: [usize; 3],
    arguments: Address,
}

impl Call {
    fn address(&self, index: usize) -> Address {
        self.arguments.element(index)
    }

    fn argument<T: Copy>(&self, index: usize) -> T {
        self.address(index).read()
    }

    /// An argument that is an `int`.
    fn count(&self, index: usize) -> usize {
        self.argument::<u32>(index) as usize
    }

    fn tensor(&self, index: usize, dtype: Dtype) -> Tensor {
        Tensor { address: self.argument(index), dtype }
    }

    /// An argument whose type is one of the kernel's template arguments.
    fn object(&self, index: usize, template_argument: usize) -> Option<Object> {
        Some(Object { of: self.kernel.argument(template_argument)?, address: self.address(index) })
    }
}

impl Kernel {
    /// The kernel behind a stub, if it is PyTorch's.
    pub fn find(stub: usize) -> Option<Arc<Kernel>> {
        let mut kernels = KERNELS.lock().unwrap();
        let look_up = || Some(Arc::new(Kernel { name: Type::of_kernel(&symbols::name(stub)?), warned: Once::new() }));
        kernels.entry(stub).or_insert_with(look_up).clone()
    }

    /// `arguments` points to a pointer to each argument.
    pub unsafe fn launch(&self, grid: [u32; 3], arguments: *const *const u8, stream: &Stream) {
        // SAFETY: the caller keeps CUDA's contract for a launch.
        let arguments = unsafe { Address::new(arguments as usize) };
        let call = Call { kernel: self.name, grid: grid.map(|blocks| blocks as usize), arguments };
        let work = prepare(&call).unwrap_or_else(|| {
            self.warned.call_once(|| self.warn());
            Box::new(|| {})
        });
        run(stream, self.name.name(), work);
    }

    fn warn(&self) {
        let name: String = self.name.text().chars().take(SHOWN_CHARACTERS).collect();
        // What CUB's sorts and scans leave behind becomes sizes, so going on could use up the machine's memory.
        if *STRICT || name.starts_with("at_cuda_detail::cub::") {
            lacks!("PyTorch's kernel {name}");
        }
        // One write keeps the lines of different ranks apart.
        let line = format!("vgpu: this kernel of PyTorch does nothing, so its results are wrong: {name}\n");
        eprint!("{line}");
    }
}

fn prepare(call: &Call) -> Option<Work> {
    if call.kernel.name() == "spin_kernel" {
        // This is torch.cuda._sleep, on a GPU whose clock runs at 1 GHz.
        let cycles = call.argument(0);
        return Some(Box::new(move || std::thread::sleep(Duration::from_nanos(cycles))));
    }
    let families = [
        elementwise::prepare,
        reduce::prepare,
        foreach::prepare,
        copies::prepare,
        indexing::prepare,
        random::prepare,
        layers::prepare,
    ];
    families.iter().find_map(|prepare| prepare(call))
}

fn run(stream: &Stream, name: &str, work: Work) {
    stream.run_kernel(name, move || {
        work();
        std::thread::sleep(Duration::from_micros(*EXTRA_MICROS as u64));
    });
}

// The few calls of cuDNN and CUPTI that PyTorch can't do without. `tests/vgpu/libraries` generates the rest.
export! {
    fn cuptiGetResultString(_: i32, text: *mut *const std::ffi::c_char) { *text = c"the virtual GPU has no CUPTI".as_ptr() }
}

/// The release that PyTorch was compiled with.
#[unsafe(no_mangle)]
pub extern "C" fn cudnnGetVersion() -> usize {
    91002
}
