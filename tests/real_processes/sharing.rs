//! System V objects, queues, futexes and mutexes that a guest shares with an outsider.

round_trips_beside_outsider! { "real/sharing.c":
    semaphores_are_shared_and_undone_for_an_outsider => "semaphores",
    messages_pass_to_and_from_an_outsider => "messages",
    a_named_queue_is_shared_with_an_outsider => "named_queue",
    an_outsider_reads_a_segment_and_counts_its_users => "segment",
    futexes_in_a_file_wake_guests_and_outsiders => "futexes",
    a_guest_sees_an_outsiders_stores_to_a_segment => "changed_segment",
    a_robust_mutex_in_a_file_is_shared_with_an_outsider => "mutex",
}
