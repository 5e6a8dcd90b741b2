package backend

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/dedup/dedup/internal/param"
	"github.com/dedup/dedup/internal/redact"
)

// An Opener connects to the store that u names and checks that it can be used.
// The store owns the connection. An error wraps [ErrInvalid] if the URL is at
// fault, and never holds a password.
type Opener func(ctx context.Context, u *URL) (Store, error)

type driver struct {
	open   Opener
	params []string
}

var (
	driversMu sync.RWMutex
	drivers   = map[string]driver{}
)

// bundled names the package for each family of schemes in this module.
var bundled = map[string]string{
	"etcd":       "etcd",
	"zk":         "zk",
	"memory":     "memory",
	"mysql":      "mysql",
	"postgres":   "postgres",
	"postgresql": "postgres",
	"redis":      "redis",
	"rediss":     "redis",
	"sqlite":     "sqlite",
}

// schemeAliases maps a server's own name to the family of schemes whose protocol it speaks.
var schemeAliases = map[string]string{"valkey": "redis", "valkeys": "rediss", "mariadb": "mysql"}

func resolveAlias(scheme string) string {
	driversMu.RLock()
	defer driversMu.RUnlock()
	name, _, _ := strings.Cut(scheme, "+")
	family, isAlias := schemeAliases[name]
	if _, isRegistered := drivers[scheme]; isRegistered || !isAlias {
		return scheme
	}
	return family + strings.TrimPrefix(scheme, name)
}

// Register makes URLs of a scheme available to [Open]. params lists the query
// parameters that open understands; a URL with any other is refused before open
// is called. Register is meant for init functions, and panics if the scheme is taken.
func Register(scheme string, open Opener, params ...string) {
	scheme = strings.ToLower(scheme)
	driversMu.Lock()
	defer driversMu.Unlock()
	if _, taken := drivers[scheme]; taken {
		panic("dedup: scheme " + scheme + " is registered twice")
	}
	drivers[scheme] = driver{open, params}
}

// Open connects to the store that url names, and logs risky server settings to
// [slog.Default]. The store's package must be imported. Parameters that configure
// a Guard, such as namespace, are for dedup.Open and are refused here.
func Open(ctx context.Context, url string) (Store, error) {
	u, err := ParseURL(url)
	if err != nil {
		return nil, err
	}
	return u.Open(ctx, slog.Default())
}

// Open is like the function [Open], with a logger of the caller's choice.
func (u *URL) Open(ctx context.Context, log *slog.Logger) (Store, error) {
	d, err := lookup(u.Scheme)
	if err != nil {
		return nil, err
	}
	if err := d.checkParams(u); err != nil {
		return nil, err
	}
	store, err := d.open(ctx, u)
	if err != nil {
		return nil, conceal(err, u)
	}
	if auditor, ok := store.(Auditor); ok {
		findings, err := auditor.Audit(ctx)
		if err != nil {
			log.WarnContext(ctx, "dedup: could not read the server's settings", "error", err)
		}
		for _, finding := range findings {
			if finding.Severe {
				log.WarnContext(ctx, "dedup: risky server setting", "finding", finding.Risk)
			}
		}
	}
	return store, nil
}

func lookup(scheme string) (driver, error) {
	driversMu.RLock()
	defer driversMu.RUnlock()
	if d, ok := drivers[scheme]; ok {
		return d, nil
	}
	if ours := schemeMeantBy(scheme); ours != "" {
		return driver{}, badURL("no store has the scheme %q; %s", scheme, ours)
	}
	family, _, _ := strings.Cut(scheme, "+")
	pkg, known := bundled[family]
	if _, imported := drivers[family]; !known || imported {
		pkg = "all"
	}
	return driver{}, badURL(`unknown scheme %q (registered: %v); check the spelling, or import _ "github.com/dedup/dedup/backend/%s"`,
		scheme, slices.Sorted(maps.Keys(drivers)), pkg)
}

func (d driver) checkParams(u *URL) error {
	if slices.Contains(d.params, param.Any) {
		return nil
	}
	for _, name := range slices.Sorted(maps.Keys(u.Params)) {
		if slices.Contains(d.params, name) {
			continue
		}
		if meant, ok := param.Meant(name, slices.Concat(d.params, param.All)); ok {
			return badURL("unknown parameter %s; did you mean %s?", redact.Name(name, u.Params), meant)
		}
		own := "none"
		if len(d.params) > 0 {
			own = fmt.Sprint(d.params)
		}
		return badURL("unknown parameter %s; the %s store takes %s, and dedup.Open takes the Guard's options, such as lock_ttl",
			redact.Name(name, u.Params), u.Scheme, own)
	}
	return nil
}

// conceal shortens an opener's error if it would show a secret of u. An opener keeps the password out of its own
// messages, but client libraries and servers quote the users, databases and values that they refuse, and a mistyped URL
// may have the password in one.
func conceal(err error, u *URL) error {
	parts := []string{u.Path, u.Username}
	if u.Password == "" {
		parts = append(parts, u.Username+"@") // its colon may have been percent-encoded
	}
	parts = append(parts, u.Params["user"]+"@") // which may have been given as user:password
	for _, value := range u.Params {
		parts = append(parts, value)
	}
	shown, isCut := redact.Cut(err.Error(), parts...)
	if !isCut {
		return err
	}
	return &concealed{shown + "... (the rest is withheld, since it may hold a password; " +
		"check the URL's separators and percent-encoding)", err}
}

// A concealed error matches what its cause matches. It has no Unwrap,
// since error reporters print each link of a chain.
type concealed struct {
	message string
	cause   error
}

func (c *concealed) Error() string        { return c.message }
func (c *concealed) Is(target error) bool { return errors.Is(c.cause, target) }
