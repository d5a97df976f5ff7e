// The KV cache's layout, which `cache.py` mirrors. A workgroup has a thread for each slot of a page.
//
// A head's row is its packed values, and then any float16 scales, one for each 32. In a page, values lie slot after
// slot and keys word after word, since attention gives a thread a column of the values but a whole key.
struct Encoding {
    is_key: bool,
    bits: u32,  // 32, 16, 8 or 4: f32, f16, q8_0 or q4_0
    width: u32,
    rotation: u32,
    n_words: u32,
}

// `head_page` is page * n_kv_heads + head.
fn cache_index(e: Encoding, head_page: u32, slot: u32, word: u32) -> u32 {
    return head_page * PAGE_SIZE * e.n_words + select(slot * e.n_words + word, word * PAGE_SIZE + slot, e.is_key);
}

fn first_scale_word(e: Encoding) -> u32 { return e.width * e.bits / 32; }

// The Hadamard rotation of every run of `size` among the first `count` values of `heads`, in workgroup memory.
// It waits for them to be written, and leaves them ready to read.
fn rotate(thread: u32, count: u32, size: u32) {
    workgroupBarrier();
    for (var distance = 1u; distance < size; distance *= 2) {
        for (var pair = thread; pair < count / 2; pair += PAGE_SIZE) {
            let i = 2 * pair - pair % distance;
            let a = heads[i];
            let b = heads[i + distance];
            heads[i] = (a + b) * sqrt(0.5);
            heads[i + distance] = (a - b) * sqrt(0.5);
        }
        workgroupBarrier();
    }
}
