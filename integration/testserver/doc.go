package testserver

// # Where a server comes from
//
// A test takes the first of these:
//
//  1. The URL in DEDUP_TEST_REDIS_URL, DEDUP_TEST_ETCD_URL, DEDUP_TEST_ZK_URL, DEDUP_TEST_POSTGRES_URL or
//     DEDUP_TEST_MYSQL_URL, which must have no parameters of a Guard. Only tests that do not disturb a server use it.
//  2. The binary on this machine, as Debian installs it.
//  3. A container on the host's network, which is tested on Linux only. scripts/build-image builds its image on demand.
//
// Set DEDUP_TEST_SERVERS to local or containers to choose between the last two.
//
// # Slow tests
//
// A test is slow if it starts a cluster or a browser, or calls [Slow]. The flag -short skips it.
//
// # Other versions
//
// DEDUP_TEST_DEBIAN names the Debian release of the containers' image. An image is built once, so remove
// it with docker rmi to renew it. To run one test on such an image:
//
//	DEDUP_TEST_SERVERS=containers DEDUP_TEST_DEBIAN=trixie DEDUP_TEST_REDIS_SERVER=valkey-server go -C integration test ./rabbitmq
//	DEDUP_TEST_DEBIAN=sid DEDUP_TEST_MYSQL_SERVER=mysqld make faults ON=mysql
