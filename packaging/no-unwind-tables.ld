/*
 * A linker script that leaves out the unwind tables, which take 1.9 MB. A panic aborts, and the
 * binary has no symbols for a backtrace, so nothing needs them. The C start-up files keep their own,
 * because they refer to them.
 */
SECTIONS {
    /DISCARD/ : { EXCLUDE_FILE(*crtbegin*.o *crtend*.o) *(.eh_frame) }
} INSERT AFTER .text;
