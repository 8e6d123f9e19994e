// A tree reduction over a workgroup of THREADS, a power of 4. The order is fixed, so results repeat.

var<workgroup> terms: array<f32, THREADS>;

fn workgroup_sum(thread: u32, term: f32) -> f32 {
    terms[thread] = term;
    for (var count = THREADS / 4; count > 0; count /= 4) {
        workgroupBarrier();
        if thread < count {
            terms[thread] += terms[thread + count] + terms[thread + 2 * count] + terms[thread + 3 * count];
        }
    }
    return workgroupUniformLoad(&terms[0]);
}
