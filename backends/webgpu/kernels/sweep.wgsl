// Read a buffer and do next to nothing with it, to measure the memory's bandwidth.
struct Args { first_workgroup: u32 }

@group(0) @binding(1) var<storage> data: array<vec4u>;
@group(0) @binding(2) var<storage, read_write> out: array<vec4u>;

@compute @workgroup_size(THREADS)
fn sweep(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    var sum = vec4u();
    for (var i = 0u; i < LOADS; i++) { sum += data[(workgroup_number(id) * LOADS + i) * THREADS + thread]; }
    if all(sum == vec4u(1, 2, 3, 4)) { out[0] = sum; }  // or the compiler would drop the loads
}
