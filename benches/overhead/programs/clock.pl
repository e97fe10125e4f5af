# Reads the clock as often as the argument says, and prints how often it was past the epoch.
use Time::HiRes 'time';

my $past = 0;
for (1 .. $ARGV[0]) { $past++ if time > 0 }
print "$past\n";
