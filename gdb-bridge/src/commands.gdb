# Hindsight's commands for gdb. Each is a `monitor` command, and those that move need a `continue`.

if $_gdb_major >= 15
  set unwind-on-signal on
else
  set unwindonsignal on
end

# A watchpoint keeps a copy of what it watches.
set max-value-size 268435456

# A replay shows one process at a time.
set detach-on-fork on
with confirm off -- define set hookpost-detach-on-fork
  set detach-on-fork on
  echo hindsight: gdb shows one process at a time, so detach-on-fork stays on; see `help process`\n
end

with confirm off -- define hindsight-continue
  with print inferior-events off -- with follow-fork-mode child -- continue
end
document hindsight-continue
Part of hindsight-travel. A move to another process comes as a fork.
end

with confirm off -- define hindsight-go-on
  if $_thread
    # Unlike a comparison, this is written the same in every language.
    if $r11 - 1751740004
    else
      hindsight-continue
    end
  end
end
document hindsight-go-on
Part of hindsight-travel. It goes on if a catchpoint has stopped gdb on the way.
end

with confirm off -- define hindsight-travel-from
  hindsight-continue
  hindsight-go-on
  hindsight-go-on
  if $_inferior - $arg0
    eval "with print inferior-events off -- remove-inferiors %d-%d", $arg0, $_inferior - 1
  end
end
document hindsight-travel-from
Part of hindsight-travel. It removes the inferiors that gdb leaves, from the given one on.
end

with confirm off -- define hindsight-travel
  eval "hindsight-travel-from %d", $_inferior
  # This makes gdb read the values of watchpoints afresh.
  with solib-search-path -- echo
end
document hindsight-travel
Part of Hindsight's goto, process, blame, failures and restart.
end

with confirm off -- define when
  monitor when
end
document when
Show the present moment, its time and the process.
end

with confirm off -- define goto
  dont-repeat
  monitor plan goto
  set $_hindsight_word = 0
  while $_hindsight_word < $argc
    eval "monitor word $arg%d", $_hindsight_word
    set $_hindsight_word = $_hindsight_word + 1
  end
  hindsight-travel
end
document goto
Go to a place in the recording, ignoring breakpoints.
Usage: goto start|end|failure[:N]|blame[:N]|crash[:N]|output:REGEX|time:HH:MM:SS|MOMENT
end

with confirm off -- define process
  dont-repeat
  if $argc
    monitor plan process $arg0
    hindsight-travel
  else
    monitor when
  end
end
document process
Show another process, with the same breakpoints. "hindsight ps" lists them.
Usage: process PID
The moment stays if the process exists now. Otherwise this goes on to the start of its
program, or back to its end.
end

with confirm off -- define checkpoint
  dont-repeat
  monitor checkpoint
end
document checkpoint
Keep the present moment, so that "restart N" returns to it at once.
end

with confirm off -- define restart
  dont-repeat
  if $argc
    monitor plan restart $arg0
  else
    monitor plan restart
  end
  hindsight-travel
end
document restart
Return to a checkpoint: the latest, unless a number is given.
Usage: restart [N]
end

with confirm off -- define failures
  dont-repeat
  monitor plan failures
  hindsight-travel
end
document failures
List the assertions that fail in the recording.
end

with confirm off -- define blame
  dont-repeat
  if $argc
    monitor plan blame $arg0
  else
    monitor plan blame
  end
  hindsight-travel
end
document blame
List what last wrote the memory that a failed assertion read, and go to the likeliest cause.
Usage: blame [N]
Without a number it is the failure that was last visited, or else the first.
end

with confirm off -- define hindsight-undo
  if $_thread
    monitor undo
    # This empties gdb's cache of memory.
    with stack-cache off -- echo
  end
end
document hindsight-undo
Undo what calls of the program's functions have done.
end

# A call that fails skips the hook after it.
with confirm off -- define hook-print
  hindsight-undo
end
with confirm off -- define hookpost-print
  hindsight-undo
end
with confirm off -- define hookpost-call
  hindsight-undo
end
with confirm off -- define hookpost-output
  hindsight-undo
end
with confirm off -- define hookpost-printf
  hindsight-undo
end

with confirm off -- define hindsight-name-thread
  if $_thread
    # Reading this selects the thread, and is written the same in every language.
    if $_siginfo
    end
  end
end
document hindsight-name-thread
Tell Hindsight which thread is selected, as the packet for a step backward does not.
end

# conditions.py replaces it.
with confirm off -- define hindsight-conditions
end

# The reverse commands run these too.
with confirm off -- define hook-continue
  hindsight-conditions
end
with confirm off -- define hook-step
  hindsight-name-thread
end
with confirm off -- define hook-stepi
  hindsight-name-thread
end
with confirm off -- define hook-next
  hindsight-name-thread
end
with confirm off -- define hook-nexti
  hindsight-name-thread
end
with confirm off -- define hook-finish
  hindsight-name-thread
end
