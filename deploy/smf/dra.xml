<?xml version="1.0"?>
<!DOCTYPE service_bundle SYSTEM "/usr/share/lib/xml/dtd/service_bundle.dtd.1">
<service_bundle type="manifest" name="dra">
  <service name="site/dra" type="service" version="1">
    <create_default_instance enabled="false"/>
    <single_instance/>

    <dependency name="filesystem" grouping="require_all" restart_on="none" type="service">
      <service_fmri value="svc:/system/filesystem/local:default"/>
    </dependency>
    <dependency name="pools" grouping="require_all" restart_on="restart" type="service">
      <service_fmri value="svc:/system/pools:default"/>
    </dependency>
    <dependency name="memory-caps" grouping="optional_all" restart_on="none" type="service">
      <service_fmri value="svc:/system/rcap:default"/>
      <service_fmri value="svc:/system/zones:default"/>
      <service_fmri value="svc:/system/zones-monitoring:default"/>
    </dependency>
    <dependency name="policy" grouping="require_all" restart_on="none" type="path">
      <service_fmri value="file://localhost/etc/dra/dra.yaml"/>
    </dependency>

    <method_context>
      <method_environment>
        <envvar name="PATH" value="/opt/dra/bin:/usr/sbin:/usr/bin"/>
      </method_environment>
    </method_context>

    <exec_method type="method" name="start" timeout_seconds="60"
      exec="/lib/svc/method/svc-dra start"/>
    <exec_method type="method" name="stop" timeout_seconds="180"
      exec="/lib/svc/method/svc-dra stop %{restarter/contract}"/>
    <exec_method type="method" name="refresh" timeout_seconds="60"
      exec="/lib/svc/method/svc-dra refresh"/>

    <!-- dra kills commands that time out. Only its own exit is a failure of the service. -->
    <property_group name="startd" type="framework">
      <propval name="ignore_error" type="astring" value="core,signal"/>
    </property_group>

    <stability value="Unstable"/>
    <template>
      <common_name>
        <loctext xml:lang="C">Move CPUs and memory between pools</loctext>
      </common_name>
    </template>
  </service>
</service_bundle>
