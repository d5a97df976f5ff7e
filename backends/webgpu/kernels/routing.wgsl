// A choice is one of a token's k experts: number token * k + rank. `routing` is [T, 2, k].
fn routing_index(choice: u32) -> u32 { return choice + choice / args.top_k * args.top_k; }

// It indexes memory, and a hook may have put anything in `routing`.
fn chosen_expert(choice: u32) -> u32 { return min(u32(routing[routing_index(choice)]), args.n_experts - 1); }
