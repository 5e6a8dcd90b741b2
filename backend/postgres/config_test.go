package postgres

import (
	"crypto/tls"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/internal/testnet"
)

// These are the effects that a server cannot see. integration/postgres has the others.
func TestParametersReachThePool(t *testing.T) {
	type config = *pgxpool.Config
	for rest, holds := range map[string]func(config) bool{
		"h": func(c config) bool {
			return c.MaxConns == 10 && c.ConnConfig.ConnectTimeout == 3*time.Second && c.ConnConfig.Port == 5432
		},
		"h?connect_timeout=":                         func(c config) bool { return c.ConnConfig.ConnectTimeout == 0 },
		"h?target_session_attrs=any":                 func(c config) bool { return c.ConnConfig.ValidateConnect != nil },
		"h?pool_max_conn_lifetime=1.5d":              func(c config) bool { return c.MaxConnLifetime == 36*time.Hour },
		"h?max_idle_connection_lifetime=90":          func(c config) bool { return c.MaxConnIdleTime == 90*time.Second },
		"h?connection_limit=3&pool_min_conns=999999": func(c config) bool { return c.MaxConns == 3 && c.MinConns == 3 },
		"h?max_idle_connection_lifetime=0":           func(c config) bool { return c.MaxConnIdleTime > 0 },
		"h?pgbouncer=true":                           func(c config) bool { return c.ConnConfig.DefaultQueryExecMode == pgx.QueryExecModeExec },
		"h?ssl=true":                                 func(c config) bool { return c.ConnConfig.TLSConfig != nil && len(c.ConnConfig.Fallbacks) == 0 },
		"h?sslmode=require&sslaccept=strict":         func(c config) bool { return !c.ConnConfig.TLSConfig.InsecureSkipVerify },
		"h?ssl=true&sslmode=verify-full":             func(c config) bool { return !c.ConnConfig.TLSConfig.InsecureSkipVerify },
		"h?sslmode=no-verify": func(c config) bool {
			return c.ConnConfig.TLSConfig.InsecureSkipVerify && len(c.ConnConfig.Fallbacks) == 0
		},
		"h?sslmode=no-verify&sslaccept=strict": func(c config) bool { return !c.ConnConfig.TLSConfig.InsecureSkipVerify },
		"h?sslnegotiation=direct":              func(c config) bool { return c.ConnConfig.SSLNegotiation == "direct" },
		"a,b?sslmode=require&ssl_min_protocol_version=TLSv1.3": func(c config) bool {
			return c.ConnConfig.Fallbacks[0].TLSConfig.MinVersion == tls.VersionTLS13
		},
		"h?options=endpoint%3Dep-1": func(c config) bool { return c.ConnConfig.RuntimeParams["options"] == "endpoint=ep-1" },
	} {
		u, err := backend.ParseURL("postgres://" + rest)
		storetest.Must(t, err)
		if c, err := configOf(u); err != nil || !holds(c) {
			t.Errorf("postgres://%s was not followed: %v", rest, err)
		}
	}
}

func TestOpenRefusesBeforeItConnects(t *testing.T) {
	dead, causes := testnet.DeadAddr(t), map[string]string{}
	const lossy = "synchronous_commit is unsafe here"
	for query, cause := range map[string]string{
		"sttatement_timeout=5s":                `unknown parameter "sttatement_timeout"; did you mean statement_timeout?`,
		"retnetion=7d":                         `unknown parameter "retnetion"; did you mean retention?`,
		"password=SECRET&sslmod=require":       "did you mean sslmode?",
		"password=a&SECRET=b":                  "%26",
		"pasword=a&SECRET":                     "%26",
		"fsync=off":                            `unknown parameter "fsync"`,
		"a.b%20synchronous_commit=off":         "unknown parameter",
		"target_session_attrs=standby":         "a standby takes no claims",
		"target_session_attrs=prefer-standby":  "a standby takes no claims",
		"target_session_attrs=read-only":       "a standby takes no claims",
		"load_balance_hosts=random":            "a winner on each",
		"replication=database":                 "a replication connection",
		"sslcrl=crl.pem":                       "a revoked certificate",
		"gssencmode=require":                   "no GSSAPI",
		"oauth_client_secret=SECRET":           "signs in only",
		"default_transaction_read_only=off":    "switchover",
		"bytea_output=escape":                  "only as hex",
		"synchronous_commit=off":               lossy,
		"Synchronous_Commit=local":             lossy,
		"options=-c%20synchronous_commit%3D0":  lossy,
		"options=-c+synchronous_commit=off":    lossy,
		"options=-csynchronous_commit=no":      lossy,
		"options=-ecsynchronous_commit=off":    lossy,
		"options=--SYNCHRONOUS-COMMIT=Off":     lossy,
		`options=--synchronous\_commit=off`:    lossy,
		"options=-e%09--synchronous_commit=0":  lossy,
		"pool_health_check_period=0s":          "must be positive",
		"pool_min_conns=-1":                    "must not be negative",
		"pool_max_conn_lifetime=1w":            `pool_max_conn_lifetime is "1w"`,
		"statement_cache_capacity=-1":          "must be positive",
		"connection_limit=1&pool_max_conns=2":  "two names",
		"ssl=true&sslmode=disable":             "demands TLS",
		"ssl_max_protocol_version=TLSv1.1":     "older versions are unsafe",
		"hostaddr=localhost":                   "numeric address",
		"keepalives_idle=1m":                   `keepalives_idle is "1m"`,
		"sslmode=yes&sslpassword=it's'SECRET":  "sslmode is invalid",
		"sslmode=yes&application_name=aSECRET": "sslmode is invalid",
	} {
		causes["postgres://app:SECRET@"+dead+"/db?"+query] = cause
	}
	causes["postgres://app:SECRET@/db"] = "needs a host"
	storetest.OpenFails(t, dedup.ErrInvalid, causes)
}

func TestAPoolersRefusalOfASettingIsNoOutage(t *testing.T) {
	for message, want := range map[string]error{
		"unsupported startup parameter: search_path":    dedup.ErrInvalid,
		"no more connections allowed (max_client_conn)": dedup.ErrUnavailable,
	} {
		pooler, err := net.Listen("tcp", "127.0.0.1:0")
		storetest.Must(t, err)
		defer pooler.Close()
		go refuseAll(pooler, &pgproto3.ErrorResponse{Severity: "FATAL", Code: "08P01", Message: message})
		storetest.OpenFails(t, want, map[string]string{fmt.Sprint("postgres://app@", pooler.Addr(), "?sslmode=disable&schema=shop"): message})
	}
}

func refuseAll(listener net.Listener, refusal *pgproto3.ErrorResponse) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		session := pgproto3.NewBackend(conn, conn)
		_, _ = session.ReceiveStartupMessage() // the client reports what went wrong
		session.Send(refusal)
		_ = session.Flush()
		_ = conn.Close()
	}
}
