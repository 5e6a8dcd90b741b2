package redis

import (
	"net"
	"strings"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend"
)

// setTopology reads which servers a URL names, and the credentials for each kind.
//
// Our own URLs say the topology in the scheme. Those of go-redis all start with redis:// or
// rediss://, so there master_name stands for Sentinel, and addr without it for a Cluster.
func setTopology(opts *goredis.UniversalOptions, u *backend.URL) (err error) {
	opts.Username, opts.Password = u.Username, u.Password
	port, db := 6379, u.Path
	_, topology, _ := strings.Cut(u.Scheme, "+")
	_, hasMaster := u.Params["master_name"]
	_, hasUsername := u.Params["username"]
	_, hasPassword := u.Params["password"]
	switch {
	case topology == "sentinel":
		port = 26379
		opts.SentinelUsername, opts.SentinelPassword = u.Params["sentinel_username"], u.Params["sentinel_password"]
		if opts.MasterName, db, _ = strings.Cut(u.Path, "/"); opts.MasterName == "" {
			return invalid("%[1]s:// needs the master's name, as in %[1]s://host:26379/mymaster", u.Scheme)
		}
	case hasMaster:
		// go-redis has the credentials the other way round from redis+sentinel://.
		opts.SentinelUsername, opts.SentinelPassword = u.Username, u.Password
		opts.Username, opts.Password = u.Params["username"], u.Params["password"]
		// The client logs the name, so it must not have swallowed the next parameter.
		if opts.MasterName = u.Params["master_name"]; opts.MasterName == "" || strings.Contains(opts.MasterName, "=") {
			return invalid("master_name must be the master's name, with & before the next parameter")
		}
	case hasUsername || hasPassword:
		return invalid("the parameters username and password go with master_name; without it, write %s://user:password@host", u.Scheme)
	case topology == "cluster" || u.Params["addr"] != "":
		opts.IsClusterMode = true
	case len(u.Hosts) > 1:
		return invalid("%[1]s:// takes one host; for several use %[1]s+cluster:// or %[1]s+sentinel://", u.Scheme)
	}
	if db != "" && clientParams(opts)["db"](db) != nil {
		return invalid("the URL's path must end in a database number")
	}
	if opts.Addrs, err = u.Addrs(port); err != nil {
		return err
	}
	more, err := moreAddrs(u.Params["addr"], port)
	opts.Addrs = append(opts.Addrs, more...)
	return err
}

// moreAddrs holds the parameter addr to the rules for a URL's own hosts, since errors show them all.
func moreAddrs(list string, port int) ([]string, error) {
	if list == "" {
		return nil, nil
	}
	u, err := backend.ParseURL("redis://" + list)
	if err != nil || strings.ContainsAny(list, "@/?") {
		return nil, invalid("addr must be host:port, or several with commas between them")
	}
	return u.Addrs(port)
}

// setVerification applies other clients' parameters for checking the servers' certificates.
func setVerification(opts *goredis.UniversalOptions, u *backend.URL) error {
	// go-redis's URLs hold every node to the name of the first host, as some managed clusters need.
	config, byOwnHost := opts.TLSConfig, strings.Contains(u.Scheme, "+")
	var skipsByGoRedis, skipsByRedisPy bool
	err := set(u.Params, map[string]setter{
		"skip_verify": boolean(&skipsByGoRedis), "ssl_cert_reqs": certReqs(&skipsByRedisPy), "tls_verify_node_host": boolean(&byOwnHost),
	})
	if err != nil {
		return err
	}
	if u.Params["skip_verify"] != "" && u.Params["ssl_cert_reqs"] != "" && skipsByGoRedis != skipsByRedisPy {
		return invalid("skip_verify and ssl_cert_reqs contradict each other")
	}
	config.InsecureSkipVerify = skipsByGoRedis || skipsByRedisPy
	if config.InsecureSkipVerify && config.RootCAs != nil {
		return invalid("skip_verify is unsafe beside tls_ca, which it would silently turn off; so is ssl_cert_reqs=none")
	}
	if !byOwnHost && config.ServerName == "" {
		config.ServerName, _, err = net.SplitHostPort(opts.Addrs[0])
	}
	return err
}
