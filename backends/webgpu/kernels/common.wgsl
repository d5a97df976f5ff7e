// What every kernel starts with. Each file declares its own `Args`, which the host fills by name.
// Kernels use only core WGSL, with no f16 and no subgroups: threads meet in workgroup memory.
@group(0) @binding(0) var<uniform> args: Args;

const THREADS = 256u;  // the most in a workgroup that WebGPU promises
const LOWEST = -1e30;  // stands in for minus infinity, which compilers may assume never occurs

// A launch with too many workgroups for one dispatch is cut into several.
fn workgroup_number(id: vec3u) -> u32 { return args.first_workgroup + id.x; }

fn thread_number(id: vec3u) -> u32 { return args.first_workgroup * THREADS + id.x; }

fn ceil_div(size: u32, step: u32) -> u32 { return (size + step - 1) / step; }

// By its bits, since fast maths turns `x != x` into false.
fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7FFFFFFF) > 0x7F800000; }

fn nan() -> f32 {
    var bits = 0x7FC00000u;  // a constant expression may not be NaN
    return bitcast<f32>(bits);
}

// Unlike `clamp`, it lets NaN through to the logits, where it is reported.
fn clip(x: f32, low: f32, high: f32) -> f32 { return select(clamp(x, low, high), x, is_nan(x)); }

// WGSL leaves overflow undefined, so these keep their arguments in range.
fn sigmoid(x: f32) -> f32 { return 1 / (1 + exp(clip(-x, -80, 80))); }

fn safe_tanh(x: f32) -> f32 { return select(tanh(clamp(x, -15, 15)), x, is_nan(x)); }

fn gelu(x: f32) -> f32 { return x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)); }

// Abramowitz and Stegun's formula 7.1.26, which is right to 1.5e-7.
fn erf(x: f32) -> f32 {
    let t = 1 / (1 + 0.3275911 * abs(x));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return sign(x) * (1 - series * exp(-x * x));
}

// Mirrors `backends/activations.py`. The host numbers the functions.
fn apply(function: u32, x: f32, y: f32) -> f32 {
    switch function {
        case ADD: { return x + y; }
        case MULTIPLY: { return x * y; }
        case ACTIVATE_SILU: { return x * sigmoid(x); }
        case ACTIVATE_GELU: { return gelu(x); }
        case ACTIVATE_GELU_ERF: { return x * (1 + erf(x * 0.7071067812)) / 2; }
        case ACTIVATE_RELU2: { return x * clip(x, 0, 3e38); }
        case ACTIVATE_TANH: { return safe_tanh(x); }
        case ACTIVATE_SIGMOID: { return sigmoid(x); }
        case GATE_SILU: { return x * sigmoid(x) * y; }
        case GATE_GELU: { return gelu(x) * y; }
        case GATE_SIGMOID: { return sigmoid(x) * y; }
        case GATE_CLAMPED: {
            let gate = clip(x, -3e38, 7);
            return gate * sigmoid(1.702 * gate) * (clip(y, -7, 7) + 1);
        }
        default: { return x; }
    }
}
