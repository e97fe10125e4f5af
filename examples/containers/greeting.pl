#!/usr/bin/perl
# With `serve` it greets one client, and says on descriptor 3 when it listens. With an address it is that client.
use strict;
use Socket;

socket(my $socket, PF_INET, SOCK_STREAM, 0) or die "socket: $!\n";
# Starting takes a while, and usually less for the server.
select(undef, undef, undef, rand(1) + ($ARGV[0] eq 'serve' ? 0 : 0.3));
if ($ARGV[0] eq 'serve') {
    bind($socket, pack_sockaddr_in(80, INADDR_ANY)) and listen($socket, 1) or die "listen: $!\n";
    open(my $ready, '>&=', 3) or die "descriptor 3: $!\n";
    syswrite($ready, "\n");
    my (undef, $peer) = unpack_sockaddr_in(accept(my $client, $socket));
    syswrite($client, "process $$ greets " . inet_ntoa($peer) . "\n");
} else {
    connect($socket, pack_sockaddr_in(80, inet_aton($ARGV[0]))) or die "connect: $!\n";
    print scalar <$socket>;
}
