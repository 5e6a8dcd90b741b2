package redis

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	goredis "github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/tlsparams"
	"github.com/dedup/dedup/internal/redact"
)

func init() {
	common := slices.Concat([]string{"batching", "min_replicas", "restore_mb", "allow_eviction", "addr"}, clientParamNames())
	for topology, own := range map[string][]string{
		"":          {"master_name", "username", "password"},
		"+cluster":  nil,
		"+sentinel": {"sentinel_username", "sentinel_password"},
	} {
		backend.Register("redis"+topology, open, slices.Concat(own, common)...)
		backend.Register("rediss"+topology, open, slices.Concat(own, tlsparams.Names, []string{"skip_verify", "ssl_cert_reqs", "tls_verify_node_host"}, common)...)
	}
}

func open(ctx context.Context, u *backend.URL) (backend.Store, error) {
	opts, err := clientOptions(u)
	if err != nil {
		return nil, err
	}
	storeOpts, err := storeOptions(u.Params)
	if err != nil {
		return nil, err
	}
	client := goredis.NewUniversalClient(opts)
	s := newStore(client, storeOpts, client.Close)
	if err := s.checkServers(ctx); err != nil {
		_ = s.Close() // the first error is the one to report
		if errors.Is(err, goredis.Nil) {
			err = fmt.Errorf("no Sentinel knows a master named %s", redact.Quote(opts.MasterName))
		}
		return nil, fmt.Errorf("redis at %s: %w", strings.Join(opts.Addrs, ","), err)
	}
	return s, nil
}

func storeOptions(params map[string]string) (Options, error) {
	if value, given := params["min_replicas"]; given && value == "" {
		// A variable that was never set must not quietly weaken the protection.
		return Options{}, invalid("min_replicas has no value")
	}
	const maxRestoreMB = 2047 // in bytes, it fits any int
	opts, batching, restoreMB := Options{}, true, defaultRestoreBytes>>20
	err := set(params, map[string]setter{
		"min_replicas":   number(&opts.MinReplicas, 0, math.MaxUint16),
		"restore_mb":     number(&restoreMB, 0, maxRestoreMB),
		"allow_eviction": boolean(&opts.AllowEviction),
		"batching":       boolean(&batching),
	})
	// In a URL 0 means none, and in Options it means the default.
	const none = -1
	if params["min_replicas"] != "" {
		opts.MinReplicas = cmp.Or(opts.MinReplicas, none)
	}
	opts.RestoreBytes = cmp.Or(restoreMB<<20, none)
	opts.DisableBatching = !batching
	return opts, err
}

func clientOptions(u *backend.URL) (*goredis.UniversalOptions, error) {
	opts := &goredis.UniversalOptions{
		ContextTimeoutEnabled: true,
		// Retrying is the Guard's job.
		MaxRetries:    -1,
		DialerRetries: 1,
		// One pool, so that pool_size is the limit.
		PipelinePoolSize: -1,
		// Nothing here needs push messages, or the commands that set them up.
		Protocol:                 2,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	}
	if err := setTopology(opts, u); err != nil {
		return nil, err
	}
	// This comes second because the parameter db overrides the path, as in go-redis.
	if err := setClientParams(opts, u.Params); err != nil {
		return nil, err
	}
	if opts.IsClusterMode && opts.DB != 0 {
		return nil, invalid("Redis Cluster has only database 0")
	}
	if opts.Username != "" && opts.Password == "" && !opts.AuthEmptyPassword {
		// go-redis would skip AUTH and run as the default user.
		return nil, invalid("the URL has a user but no password; write user:password@host, or :password@host")
	}
	var err error
	if opts.TLSConfig, err = tlsparams.Config(u); opts.TLSConfig != nil {
		err = setVerification(opts, u)
	}
	return opts, err
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", backend.ErrInvalid, fmt.Sprintf(format, args...))
}
