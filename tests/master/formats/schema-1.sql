-- What a master with schema 1 left behind. Never edit this: add a file for each new schema.
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('1');
CREATE TABLE changes (
	version INTEGER NOT NULL,
	stamp BIGINT NOT NULL,
	touched TEXT NOT NULL,
	PRIMARY KEY (version)
);
INSERT INTO "changes" VALUES(1,2944294927904631441,'{"nodes":["n1"],"reports":["n1"]}');
INSERT INTO "changes" VALUES(2,327296310699627142,'{"nodes":["n2"],"reports":["n2"]}');
INSERT INTO "changes" VALUES(3,2984490328799739703,'{"tenants":["search"]}');
INSERT INTO "changes" VALUES(4,437301059535194925,'{"tokens":["search"]}');
INSERT INTO "changes" VALUES(5,1916660933749260269,'{"tokens":["n1"]}');
INSERT INTO "changes" VALUES(6,4080527128474281071,'{"nodes":["n1"],"tenants":["search"]}');
INSERT INTO "changes" VALUES(7,61793362087654373,'{"nodes":["n1"],"tenants":[""]}');
INSERT INTO "changes" VALUES(8,4368628076943874236,'{"nodes":["n1"],"tenants":[""]}');
INSERT INTO "changes" VALUES(9,70014947708246681,'{"nodes":["n1"],"tenants":[""]}');
INSERT INTO "changes" VALUES(10,2839215692482075376,'{"nodes":["n1"],"reports":["n1"],"tenants":["search",""]}');
INSERT INTO "changes" VALUES(11,3271620695457145943,'{"nodes":["n1"],"tenants":[""]}');
INSERT INTO "changes" VALUES(12,2659349558203304509,'{"nodes":["n1"],"tenants":[""]}');
INSERT INTO "changes" VALUES(13,791188925808514727,'{"nodes":["n2"],"tenants":[""]}');
INSERT INTO "changes" VALUES(14,932515021673595441,'{"nodes":["n2"]}');
INSERT INTO "changes" VALUES(15,2472596687829332283,'{"nodes":["n1"],"tenants":[""]}');
CREATE TABLE events (
	id INTEGER NOT NULL,
	at DOUBLE NOT NULL,
	kind TEXT NOT NULL,
	message TEXT NOT NULL,
	workload TEXT,
	tenant TEXT,
	node TEXT,
	PRIMARY KEY (id)
);
INSERT INTO "events" VALUES(1,1.79822261988074016568e+09,'joined','n1 has joined',NULL,NULL,'n1');
INSERT INTO "events" VALUES(2,1.7982226199021904469e+09,'joined','n2 has joined',NULL,NULL,'n2');
INSERT INTO "events" VALUES(3,1.79822261990971589092e+09,'limits','the limits of search were set by the administrator',NULL,NULL,NULL);
INSERT INTO "events" VALUES(4,1.79822261992272353168e+09,'token','the tenant token search was made by the administrator',NULL,NULL,NULL);
INSERT INTO "events" VALUES(5,1.7982226199363422394e+09,'token','the node token n1 was made by the administrator',NULL,NULL,NULL);
INSERT INTO "events" VALUES(6,1.79822261995354199404e+09,'placed','placed on n1','running','search','n1');
INSERT INTO "events" VALUES(7,1.7982226199723935127e+09,'placed','placed on n1','succeeded',NULL,'n1');
INSERT INTO "events" VALUES(8,1.79822261997947955127e+09,'placed','placed on n1','failed',NULL,'n1');
INSERT INTO "events" VALUES(9,1.79822261998630023006e+09,'placed','placed on n1','refused',NULL,'n1');
INSERT INTO "events" VALUES(10,1.79822261999185347555e+09,'resized','n1 offers something else',NULL,NULL,'n1');
INSERT INTO "events" VALUES(11,1.79822261999185347555e+09,'running','running on n1','running','search','n1');
INSERT INTO "events" VALUES(12,1.79822261999185347555e+09,'succeeded','it has succeeded','succeeded',NULL,'n1');
INSERT INTO "events" VALUES(13,1.79822261999185347555e+09,'failed','it''s over','failed',NULL,'n1');
INSERT INTO "events" VALUES(14,1.79822261999185347555e+09,'refused','refused by n1: no such user','refused',NULL,'n1');
INSERT INTO "events" VALUES(15,1.79822261999185347555e+09,'failed','every node that suits it has refused it. n1: no such user','refused',NULL,NULL);
INSERT INTO "events" VALUES(16,1.79822262002791476249e+09,'placed','placed on n1','placed',NULL,'n1');
INSERT INTO "events" VALUES(17,1.79822262003404378894e+09,'queued','needs 6 cores; most free is 4, on n1, where other work takes 0.25 cores (2 nodes)','queued',NULL,NULL);
INSERT INTO "events" VALUES(18,1.79822262003897166251e+09,'placed','placed on n2','draining',NULL,'n2');
INSERT INTO "events" VALUES(19,1.79822262004774808879e+09,'drained','n2 was drained by the administrator',NULL,NULL,'n2');
CREATE TABLE head (
	id INTEGER NOT NULL,
	cluster TEXT NOT NULL,
	version BIGINT NOT NULL,
	stamp BIGINT NOT NULL,
	last_event BIGINT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "head" VALUES(1,'5d1f0c52-7a0e-4b53-9d0b-2f6f3f5c8a11',15,2472596687829332283,19);
CREATE TABLE logs (
	workload TEXT NOT NULL,
	position BIGINT NOT NULL,
	data BLOB NOT NULL,
	PRIMARY KEY (workload, position)
);
INSERT INTO "logs" VALUES('running',0,X'636166C3A9202771756F746564272000205C201B5B306D0A');
INSERT INTO "logs" VALUES('succeeded',0,X'636166C3A9202771756F746564272000205C201B5B306D0A');
INSERT INTO "logs" VALUES('failed',0,X'636166C3A9202771756F746564272000205C201B5B306D0A');
INSERT INTO "logs" VALUES('refused',0,X'636166C3A9202771756F746564272000205C201B5B306D0A');
CREATE TABLE nodes (
	name TEXT NOT NULL,
	offer TEXT NOT NULL,
	cordoned BOOLEAN NOT NULL,
	draining BOOLEAN NOT NULL,
	lost BOOLEAN NOT NULL,
	PRIMARY KEY (name)
);
INSERT INTO "nodes" VALUES('n1','{"allow_launch":true,"capacity":{"cpu":8,"disk":"1Ti","gpus":[{"memory":"24Gi","model":"A10"},{"memory":"24Gi","model":"A10"}],"memory":"16Gi","net":"10gbit"},"labels":{"zone":"a"}}',0,0,0);
INSERT INTO "nodes" VALUES('n2','{"allow_launch":true,"capacity":{"cpu":2,"memory":"16Gi"},"labels":{}}',1,1,0);
CREATE TABLE profiles (
	"key" TEXT NOT NULL,
	knowledge TEXT NOT NULL,
	updated_at DOUBLE NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "profiles" VALUES('search/render','{"model":null,"need":{"cpu":0.75,"gpu":0.3,"net":0},"rate":30.0}',1.79822261999185347555e+09);
CREATE TABLE reports (
	node TEXT NOT NULL,
	heard_at DOUBLE NOT NULL,
	load TEXT NOT NULL,
	workloads TEXT NOT NULL,
	PRIMARY KEY (node)
);
INSERT INTO "reports" VALUES('n1',1.79822261999185347555e+09,'[[[1500,0,0,0,0,0],[]],[[250,0,0,0,0,0],[]],[],null]','{"failed":[1798222619979479,"",{},null],"refused":[1798222619986300,"",{},null],"running":[1798222619953542,"31 a second",{"rate":31.0},{"cpu":0.75,"gpu":0.3,"net":0}],"succeeded":[1798222619972393,"",{},null]}');
INSERT INTO "reports" VALUES('n2',1.7982226199021904469e+09,'[[[0,0,0,0,0,0],[]],[[0,0,0,0,0,0],[]],[],null]','{}');
CREATE TABLE tenants (
	name TEXT NOT NULL,
	limits TEXT NOT NULL,
	tally TEXT NOT NULL,
	PRIMARY KEY (name)
);
INSERT INTO "tenants" VALUES('search','{"max_priority":500,"most":{"cpu":20000,"gpu":2000,"memory":68719476736},"quota":{"cpu":20,"gpu":2.0,"memory":"64Gi"}}','{"placed": 0, "cpu": 750, "memory": 5368709120, "disk": 0, "net": 0, "gpu": 600, "gpu_memory": 10737418240, "workloads": 1, "running": 1, "sla met": 1}');
INSERT INTO "tenants" VALUES('','{}','{"placed": 2, "cpu": 3000, "memory": 0, "disk": 107374182400, "net": 5000000000, "gpu": 0, "workloads": 2, "succeeded": 1, "failed": 2, "queued": 1, "waiting": 1}');
CREATE TABLE tokens (
	name TEXT NOT NULL,
	digest TEXT NOT NULL,
	role TEXT NOT NULL,
	tenant TEXT,
	node TEXT,
	created_at DOUBLE NOT NULL,
	PRIMARY KEY (name)
);
INSERT INTO "tokens" VALUES('search','da2a185d92a34dbebbf5ca971c98661a07f633ff202f1fa81d04fe2494c810e1','tenant','search',NULL,1.79822261992272353168e+09);
INSERT INTO "tokens" VALUES('n1','134046e286cc9057c9fbd7f4d4f740434700a47ede0c505ec662ed044595f99d','node',NULL,'n1',1.7982226199363422394e+09);
CREATE TABLE workloads (
	name TEXT NOT NULL,
	tenant TEXT,
	node TEXT,
	held TEXT,
	spec TEXT NOT NULL,
	state TEXT NOT NULL,
	message TEXT NOT NULL,
	cards TEXT,
	sla TEXT,
	reasons TEXT,
	refused_by TEXT,
	confined BOOLEAN NOT NULL,
	evictable BOOLEAN NOT NULL,
	priority BIGINT NOT NULL,
	generation BIGINT NOT NULL,
	restarts BIGINT NOT NULL,
	log_size BIGINT NOT NULL,
	log_offset BIGINT NOT NULL,
	cpu BIGINT NOT NULL,
	memory BIGINT NOT NULL,
	disk BIGINT NOT NULL,
	net BIGINT NOT NULL,
	card_count BIGINT NOT NULL,
	share BIGINT NOT NULL,
	card_memory BIGINT NOT NULL,
	need_cpu BIGINT,
	need_net BIGINT,
	need_share BIGINT,
	exit_code BIGINT,
	submitted_at DOUBLE NOT NULL,
	rank DOUBLE,
	finished_at DOUBLE,
	PRIMARY KEY (name)
);
INSERT INTO "workloads" VALUES('running','search','n1',NULL,'{"gpu":{"count":2,"memory":"5Gi","min":"25%"},"memory":"5Gi","name":"running","profile":"render","run":{"command":["sleep","60"],"env":{"GREETING":"it''s ü"}},"sla":{"rate":30},"tenant":"search"}','running','','0,1','met',NULL,NULL,1,0,100,1798222619953542,0,24,24,750,5368709120,0,0,2,300,5368709120,750,0,300,NULL,1.79822261995354199404e+09,NULL,NULL);
INSERT INTO "workloads" VALUES('succeeded',NULL,'n1',NULL,'{"name":"succeeded","node_selector":{"node":"n1"},"run":{"command":["sleep","60"],"env":{"GREETING":"it''s ü"}}}','succeeded','it has succeeded',NULL,NULL,NULL,NULL,0,0,100,1798222619972393,0,24,24,0,0,0,0,0,0,0,NULL,NULL,NULL,0,1.7982226199723935127e+09,NULL,1.79822261999185347555e+09);
INSERT INTO "workloads" VALUES('failed',NULL,'n1',NULL,'{"name":"failed","node_selector":{"node":"n1"},"run":{"command":["sleep","60"],"env":{"GREETING":"it''s ü"}}}','failed','it''s over',NULL,NULL,NULL,NULL,0,0,100,1798222619979479,2,24,24,0,0,0,0,0,0,0,NULL,NULL,NULL,3,1.79822261997947955127e+09,NULL,1.79822261999185347555e+09);
INSERT INTO "workloads" VALUES('refused',NULL,NULL,NULL,'{"name":"refused","node_selector":{"node":"n1"},"run":{"command":["sleep","60"],"env":{"GREETING":"it''s ü"}}}','failed','every node that suits it has refused it. n1: no such user',NULL,NULL,NULL,'{"n1":"no such user"}',0,0,100,1798222619986300,0,24,24,0,0,0,0,0,0,0,NULL,NULL,NULL,NULL,1.79822261998630023006e+09,NULL,1.79822261999185347555e+09);
INSERT INTO "workloads" VALUES('placed',NULL,'n1',NULL,'{"cpu":{"min":3},"disk":"100Gi","name":"placed","net":{"min":"5gbit"},"node_selector":{"node":"n1"}}','placed','',NULL,NULL,NULL,NULL,0,0,100,1798222620027914,0,0,0,3000,0,107374182400,5000000000,0,0,0,NULL,NULL,NULL,NULL,1.79822262002791476249e+09,NULL,NULL);
INSERT INTO "workloads" VALUES('queued',NULL,NULL,'n1','{"cpu":{"min":6},"name":"queued"}','queued','',NULL,NULL,'[{"cause":"cordoned","message":"no work is placed on n2, which an administrator has cordoned","nodes":1},{"cause":"cpu","message":"needs 6 cores; most free is 4, on n1, where other work takes 0.25 cores","nodes":1}]',NULL,0,0,100,0,0,0,0,6000,0,0,0,0,0,0,NULL,NULL,NULL,NULL,1.79822262003404378894e+09,1.79821662003404378893e+09,NULL);
INSERT INTO "workloads" VALUES('draining',NULL,'n2',NULL,'{"attach":{"unit":"api.service"},"best_effort":true,"name":"draining","node_selector":{"node":"n2"}}','placed','',NULL,NULL,NULL,NULL,0,1,100,1798222620038971,0,0,0,0,0,0,0,0,0,0,NULL,NULL,NULL,NULL,1.79822262003897166251e+09,NULL,NULL);
CREATE INDEX workloads_by_node ON workloads (node, name) WHERE node IS NOT NULL;
CREATE INDEX workloads_by_tenant ON workloads (tenant, name) WHERE tenant IS NOT NULL;
CREATE INDEX workloads_by_rank ON workloads (rank, name) WHERE rank IS NOT NULL;
CREATE INDEX workloads_by_held ON workloads (held) WHERE held IS NOT NULL;
CREATE INDEX workloads_by_finished_at ON workloads (finished_at) WHERE finished_at IS NOT NULL;
COMMIT;
